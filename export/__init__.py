"""Checkpoints in, bundles out."""

import runtime  # noqa: F401 - it turns off ONNX Runtime's telemetry, before anything imports that
