"""Compares a device's logits with those stored at build time, because a driver can be wrong without failing."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime as ort
import platformdirs
from pydantic import ValidationError
from tokenizers import Tokenizer

from runtime.bundle import TOKENIZER, VERIFY_WIDTH, Bundle, Record
from runtime.devices import Cpu, device_errors
from runtime.engine import Engine
from runtime.errors import DeltaportError, describe

EXPECTED = "selftest.json"
CACHE_VARIABLE = "DELTAPORT_CACHE"
TOLERANCE = 0.2
"""Of the relative error. Float16 and int8 arithmetic stay under 0.06, and a broken kernel gives about 1."""

_TEXT = "The ferry left at 7:45, and by noon the fog had lifted. Mara wrote in her log: def tide(hour): return 3"
_LENGTH, _PROBES = 24, 32


class Expected(Record):
    tokens: list[int]
    ids: list[list[int]]
    """For each position, the most likely tokens and some spread over the vocabulary."""
    logits: list[list[float]]


def record(folder: Path, compute: Callable[[list[int]], np.ndarray] | None = None) -> None:
    """Stores the logits that `compute` gives for some tokens: by default, those of the bundle's most exact program."""
    bundle = Bundle.open(folder)
    manifest = bundle.manifest
    words = Tokenizer.from_str((bundle.folder / TOKENIZER).read_text("utf-8")).encode(_TEXT).ids
    tokens = np.resize(words, _LENGTH).tolist()
    plainest = [program for program in manifest.programs.values() if program.provider == "cpu"][-1]
    with device_errors():
        logits = (
            compute(tokens) if compute else _logits(Engine(Cpu(bundle, None), plainest, _LENGTH), tokens, [_LENGTH])
        )
    if not np.isfinite(logits).all():
        raise DeltaportError("the built model computes NaN or infinite logits")
    spread = np.linspace(0, manifest.vocabulary - 1, _PROBES, dtype=int)
    ids = np.array([[*np.argsort(-row[: manifest.vocabulary], kind="stable")[:_PROBES], *spread] for row in logits])
    values = [[float(f"{value:.4g}") for value in row] for row in np.take_along_axis(logits, ids, 1)]
    (bundle.folder / EXPECTED).write_text(Expected(tokens=tokens, ids=ids.tolist(), logits=values).model_dump_json())


def passes(engine: Engine) -> bool:
    """Runs the test once for each bundle, program, device and driver, and remembers a pass."""
    device, bundle = engine.device, engine.device.bundle
    digest = hashlib.sha256(
        json.dumps([bundle.manifest.fingerprint, device.name, device.driver, ort.__version__]).encode()
    )
    for file in engine.program.graphs.values():
        digest.update((bundle.folder / file).read_bytes())
    receipt = (
        Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("deltaport")) / "passed" / digest.hexdigest()
    )
    if receipt.exists():
        return True
    if not error(engine) <= TOLERANCE:
        return False
    with suppress(OSError):  # without a cache, the test runs on every load
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    return True


def error(engine: Engine, every_width: bool = False) -> float:
    """The relative error of the logits, in the worst of some calls that use the graphs for prompts and for decoding."""
    path = engine.device.bundle.folder / EXPECTED
    try:
        expected = Expected.model_validate_json(path.read_bytes())
    except ValidationError as invalid:
        raise DeltaportError(f"{path} is damaged: {describe(invalid)}") from None
    tokens = expected.tokens[: engine.context]
    wide = [width for width in engine.program.widths if width > VERIFY_WIDTH]
    errors = []
    for width in wide if every_width else wide[:1]:
        calls = [VERIFY_WIDTH - 1, 13, 1, 1, 1, 1]
        found = np.take_along_axis(_logits(engine, tokens, calls, width), np.array(expected.ids)[: len(tokens)], 1)
        wanted = np.array(expected.logits)[: len(tokens)]
        relative = (found - wanted).std(1) / wanted.std(1).clip(1e-6)
        errors += [part.mean() for part in np.split(relative, [calls[0], sum(calls[:2])]) if len(part)]
    return float(np.max(errors))


def _logits(engine: Engine, tokens: list[int], calls: Iterable[int], wide: int | None = None) -> np.ndarray:
    rows: list[np.ndarray] = []
    engine.reset()
    for length in calls:
        if chunk := tokens[len(rows) : len(rows) + length]:
            engine.read(chunk, len(rows), wide if length > VERIFY_WIDTH else None)
            rows += [scores.fetch().copy() for scores in engine.all_scores()]
    return np.stack(rows)
