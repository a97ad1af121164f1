"""Compares a device's logits with those stored at build time, because a driver can be wrong without failing."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, chain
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
from runtime.sampling import largest

EXPECTED = "selftest.json"
CACHE_VARIABLE = "DELTAPORT_CACHE"
TOLERANCE = 0.2
"""Of the relative error. Float16 and int8 arithmetic stay under 0.06, and a broken kernel gives about 1."""

_TEXT = "The ferry left at 7:45, and by noon the fog had lifted. Mara wrote in her log: def tide(hour): return 3"
_PROBES = 32
_STAGES = ((7,), (17, 4), (1, 1, 1, 1), (96, 4))
"""Lengths of calls, which between them use each graph. A call after a long one shows what that left in the state."""


class Expected(Record):
    tokens: list[int]
    positions: list[int]
    ids: list[list[int]]
    """For each of `positions`, the most likely tokens and some spread over the vocabulary."""
    logits: list[list[float]]


def record(folder: Path, compute: Callable[[list[int], list[int]], np.ndarray] | None = None) -> None:
    """Stores the logits of the bundle's most exact program, or those that `compute(tokens, positions)` gives."""
    bundle = Bundle.open(folder)
    manifest, calls = bundle.manifest, [call for stage in _calls() for call in stage]
    words = Tokenizer.from_str((bundle.folder / TOKENIZER).read_text("utf-8")).encode(_TEXT).ids
    tokens = np.resize(words, calls[-1].stop).tolist()
    positions = [position for call in calls for position in _scored(call)]
    if compute:
        logits = compute(tokens, positions)
    else:
        plainest = [program for program in manifest.programs.values() if program.provider == "cpu"][-1]
        with device_errors():
            logits = _logits(Engine(Cpu(bundle, None), plainest, len(tokens)), tokens, calls)
    if not np.isfinite(logits).all():
        raise DeltaportError("the built model computes NaN or infinite logits")
    spread = np.linspace(0, manifest.vocabulary - 1, _PROBES, dtype=int)
    ids = np.array([[*largest(row[: manifest.vocabulary], _PROBES), *spread] for row in logits])
    values = [[float(f"{value:.4g}") for value in row] for row in np.take_along_axis(logits, ids, 1)]
    expected = Expected(tokens=tokens, positions=positions, ids=ids.tolist(), logits=values)
    (bundle.folder / EXPECTED).write_text(expected.model_dump_json())


def passes(engine: Engine) -> bool:
    """Runs the test once for each bundle, program, device and driver, and remembers a pass."""
    device, bundle = engine.device, engine.device.bundle
    identity = [bundle.manifest.fingerprint, device.name, device.driver, ort.__version__, len(_stages_for(engine))]
    digest = hashlib.sha256(json.dumps(identity).encode())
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


def error(engine: Engine) -> float:
    """The relative error of the logits, in the worst of the stages that the context has room for."""
    path = engine.device.bundle.folder / EXPECTED
    try:
        expected = Expected.model_validate_json(path.read_bytes())
    except ValidationError as invalid:
        raise DeltaportError(f"{path} is damaged: {describe(invalid)}") from None
    errors = []
    engine.reset()
    for calls in _stages_for(engine):
        rows = [expected.positions.index(position) for call in calls for position in _scored(call)]
        found = np.take_along_axis(_logits(engine, expected.tokens, calls), np.array(expected.ids)[rows], 1)
        wanted = np.array(expected.logits)[rows]
        errors.append(np.mean((found - wanted).std(1) / wanted.std(1).clip(1e-6)))
    return float(np.max(errors))


def _calls() -> list[list[range]]:
    ends = accumulate(chain(*_STAGES))
    return [[range((end := next(ends)) - length, end) for length in stage] for stage in _STAGES]


def _stages_for(engine: Engine) -> list[list[range]]:
    first, *others = _calls()
    return [[first[0][: engine.context]], *(calls for calls in others if calls[-1].stop <= engine.context)]


def _scored(call: range) -> range:
    return call if len(call) <= VERIFY_WIDTH else call[-1:]


def _logits(engine: Engine, tokens: list[int], calls: list[range]) -> np.ndarray:
    rows, widest = [], engine.program.widths[-1]
    for call in calls:
        for start in call[::widest]:
            engine.read(tokens[start : min(start + widest, call.stop)], start)
        scores = engine.all_scores() if len(call) <= VERIFY_WIDTH else [engine.scores()]
        rows += [each.fetch().copy() for each in scores]
    return np.stack(rows)
