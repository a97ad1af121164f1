"""Adapters, sessions and buffers: one file for each provider. Only `adapters` works without ONNX Runtime."""
