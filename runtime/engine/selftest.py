"""Compares a device's logits with those stored at build time, because a driver can be wrong without failing."""

from collections.abc import Callable, Iterator

import numpy as np
from tokenizers import Tokenizer

from runtime.bundle import SELF_TEST, TOKENIZER, Bundle
from runtime.bundle.ports import VERIFY_WIDTH
from runtime.engine.expected import Expected
from runtime.engine.graphs import Inputs
from runtime.engine.lookahead import Lookahead
from runtime.engine.runner import Runner
from runtime.engine.scores import Scores, largest
from runtime.engine.sequence import Sequence
from runtime.errors import DeltaportError

CONTEXT = 544
"""Room for the widest call, which starts at position 24."""

_TEXT = "The ferry left at 7:45, and by noon the fog had lifted. Mara wrote in her log: def tide(hour): return 3"
_POSITIONS = [*range(7), *range(23, 32), *range(127, 132)]
_PROBES = 32


def record(bundle: Bundle, compute: Callable[[list[int], list[int]], np.ndarray], picture: np.ndarray | None) -> None:
    """Stores the logits that `compute(tokens, positions)` gives, and the tower's sample of its `picture`."""
    vocabulary = bundle.manifest.vocabulary
    words = Tokenizer.from_str((bundle.folder / TOKENIZER).read_text("utf-8")).encode(_TEXT).ids
    tokens = np.resize(words, _POSITIONS[-1] + 1).tolist()
    logits = compute(tokens, _POSITIONS)
    if not np.isfinite(logits).all():
        raise DeltaportError("the built model computes NaN or infinite logits")
    spread = np.linspace(0, vocabulary - 1, _PROBES, dtype=int)
    ids = np.array([[*largest(row[:vocabulary], _PROBES), *spread] for row in logits])
    values, seen = _rounded(np.take_along_axis(logits, ids, 1)), [] if picture is None else _rounded(picture)
    expected = Expected(tokens=tokens, positions=_POSITIONS, ids=ids.tolist(), logits=values, picture=seen)
    (bundle.folder / SELF_TEST).write_text(expected.model_dump_json(exclude_defaults=True))


def _rounded(rows: np.ndarray) -> list[list[float]]:
    return [[float(f"{value:.4g}") for value in row] for row in rows]


def error(runner: Runner, sequence: Sequence) -> float:
    """The relative error of the logits, at the worst of the runner's widths. `sequence` needs `CONTEXT`."""
    expected = Expected.read(runner.device.bundle)
    widths = runner.widths if runner.program.padded else (1, VERIFY_WIDTH, *runner.widths)
    errors = []
    for width in sorted(widths, reverse=True):
        errors.append(np.mean(list(_errors(_calls(runner, sequence, width, expected.tokens), expected))))
        if width > VERIFY_WIDTH:
            sequence.unbind(width)  # its scratch memory makes room for that of verifying and guessing
    if runner.takes_leaves and VERIFY_WIDTH in widths:
        errors.append(np.mean(list(_errors(_leaves(runner, sequence, expected.tokens), expected))))
    if runner.leaps:
        errors.append(np.mean(list(_errors(_leaps(runner, sequence, expected.tokens), expected))))
    if runner.program.graph("deep"):
        usual, sequence.deep_from = sequence.deep_from, 0
        errors.append(np.mean(list(_errors(_calls(runner, sequence, 1, expected.tokens), expected))))
        sequence.deep_from = usual
    return float(np.max(errors))


def _errors(rows: Iterator[tuple[int, Scores]], expected: Expected) -> Iterator[float]:
    for position, scores in rows:
        if position in expected.positions:
            index = expected.positions.index(position)
            found, wanted = scores.fetch()[expected.ids[index]], np.array(expected.logits[index])
            yield (found - wanted).std() / max(wanted.std(), 1e-6) if _candidates_agree(scores) else np.inf


def _calls(runner: Runner, sequence: Sequence, width: int, tokens: list[int]) -> Iterator[tuple[int, Scores]]:
    """Reads the text in three or more calls of one width, so that a recording is replayed with new inputs.

    Where it can, a call reads one token too many and takes it back. A last single token shows what the state holds.
    """
    runner.rewind(sequence, 0)
    narrow = width <= VERIFY_WIDTH
    for end in (1, 3, 4) if width < VERIFY_WIDTH else (7, 24, 28) if narrow else (7, 24, 128):
        while (start := len(sequence)) < end:
            read = tokens[start : min(start + width, end + (narrow and runner.program.speculates))]
            call = runner.forward(sequence, Inputs(read, start), width if runner.program.padded else None)
            yield from enumerate(call.all_scores(), start) if narrow else [(start + len(read) - 1, call.scores())]
            call.commit(min(len(read), end - start))
    yield end, runner.read(sequence, [tokens[end]]).scores()


def _leaves(runner: Runner, sequence: Sequence, tokens: list[int]) -> Iterator[tuple[int, Scores]]:
    """The text goes on in the last row, behind wrong tokens for the same place and the next."""
    runner.rewind(sequence, 0)
    for end in (1, 4, 6):
        right, wrong = tokens[len(sequence) : end], tokens[end + 1 : end + 4]
        call = runner.forward(sequence, Inputs([*right, *wrong, tokens[end]], len(sequence), leaves=(len(right),) * 2))
        yield end, call.all_scores()[-1]
        call.commit(len(right))


def _leaps(runner: Runner, sequence: Sequence, tokens: list[int]) -> Iterator[tuple[int, Scores]]:
    """The device's own draws only matter for speed. Its embeddings, and the candidates that it logs, must be right."""
    runner.rewind(sequence, 0)
    lookahead, ids = Lookahead(runner, sequence, dict), np.arange(runner.device.bundle.manifest.vocabulary)
    masks = [ids % 3 == 1, ids == tokens[6]] if runner.program.graph("sieve") else []
    for position, allowed in enumerate([*[None] * 4, *masks]):
        call = lookahead.leap(tokens[position], 1 + position % 2, allowed)
        yield position, call.all_scores()[0]
        call.commit(1)


def _candidates_agree(scores: Scores) -> bool:
    """Sampling reads the device's candidates, so they must be the largest logits under their own ids."""
    if scores.packed_best is None:
        return True
    logits, (values, ids) = scores.logits(), scores.packed_best.reshape(2, -1)
    logits = logits if scores.allowed is None else np.where(scores.allowed[: len(logits)], logits, -np.inf)
    if len(np.intersect1d(ids, np.arange(len(logits)))) != len(ids):
        return False
    return all(np.allclose(values, logits[some]) for some in (ids.astype(int), largest(logits, len(ids))))
