"""Runs the passes in Olive's engine, without its telemetry and without losing their errors."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from olive import workflows
from olive.telemetry import Telemetry

from export.pipeline.passes import DeltaportAwq, DeltaportModel, DeltaportOnnx, PassFailed
from export.pipeline.settings import Settings


def run_workflow(checkpoint: Path, output: Path, settings: Settings) -> None:
    _disable_telemetry()
    passes = {
        kind.__name__: {"module_path": f"{kind.__module__}.{kind.__name__}"} for kind in (DeltaportAwq, DeltaportOnnx)
    }
    # Olive's cache knows neither the weights nor our code, so it must not outlive the run.
    with TemporaryDirectory() as scratch, _raising_own_errors():
        config = {
            "input_model": {"type": DeltaportModel.model_type, "model_attributes": {"checkpoint": str(checkpoint)}},
            "passes": {
                "awq": {"type": DeltaportAwq.__name__, "output": str(output), **settings.model_dump(mode="json")},
                "onnx": {"type": DeltaportOnnx.__name__, "hand_over": False},
            },
            "cache_dir": scratch,
            "output_dir": scratch,
            "log_severity_level": 2,
        }
        result = workflows.run(config, package_config={"passes": passes})
    assert result.has_output_model()


def _disable_telemetry() -> None:
    """Olive sends a heartbeat before it reads its own switch, unless it believes that it runs in CI."""
    before = os.environ.get("CI")
    os.environ["CI"] = "1"
    try:
        Telemetry().disable_telemetry()
    finally:
        del os.environ["CI"]
        if before is not None:
            os.environ["CI"] = before


@contextmanager
def _raising_own_errors() -> Iterator[None]:
    """Raises a pass's error as it was, or one that Olive only logs. It also keeps Olive's log quiet."""
    errors: list[BaseException] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1]:
                errors.append(record.exc_info[1])

    logger = logging.getLogger("olive")
    handlers, logger.handlers = logger.handlers, [Collector()]
    try:
        yield
    except PassFailed as failure:
        errors.insert(0, failure.__cause__ or failure)
    finally:
        logger.handlers = handlers
    if errors:
        raise errors[0]
