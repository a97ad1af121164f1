"""Runs a program on a device, and chooses which."""
