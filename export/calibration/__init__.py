"""Runs the PyTorch layers one at a time, to calibrate them and to choose their formats."""
