"""The first stage of a build: from a checkpoint to the staged weights file, resuming where an earlier run stopped."""

import hashlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from pydantic import JsonValue
from torch import Tensor

import export
import quantize
from export.calibration.parts import CalibratedParts, PlainParts
from export.calibration.planner import Planner
from export.pipeline.estimate import Estimate
from export.pipeline.layout import Layout, Shapes
from export.pipeline.progress import progress
from export.pipeline.settings import WINDOW, Settings, pick_device
from export.pipeline.source import Source
from export.pipeline.workspace import Journal, Workspace
from export.pipeline.writer import WeightWriter
from quantize.corpus import built_in_calibration
from quantize.errors import QuantizationError
from runtime.bundle import WEIGHTS
from runtime.bundle.integrity import digest
from runtime.errors import DeltaportError
from runtime.units import size

log = logging.getLogger(__name__)


def fetch(source: Source, settings: Settings, workspace: Workspace) -> Source:
    """Completes a preview. What `write_weights` would refuse is refused before a long download."""
    if not (checkpoint := source.definition.checkpoint).downloaded:
        _, _, estimate, _ = _plan(source, settings, workspace)
        log.info(
            f"Downloading {size(checkpoint.missing_bytes)} for {checkpoint.name}. Building it then takes {estimate}"
        )
    return source.with_weights(settings)


def _plan(source: Source, settings: Settings, workspace: Workspace) -> tuple[Tensor, Planner, Estimate, torch.device]:
    shapes, device = Shapes.of(source.definition), pick_device(settings.device if settings.reads_text else "cpu")
    tokens = torch.empty(0, 0, dtype=torch.long)
    if settings.reads_text:
        text = settings.calibration or built_in_calibration()
        tokens = source.windows(text, WINDOW, settings.calibration_tokens // WINDOW)
    planner = Planner(source, shapes, settings, device)
    estimate = Estimate.of(source.definition, shapes, settings, tokens.numel(), planner.nbytes, device)
    estimate.require(workspace, device)
    return tokens, planner, estimate, device


@torch.no_grad()
def write_weights(source: Source, settings: Settings, workspace: Workspace) -> str:
    """Returns the key of the finished work."""
    tokens, planner, estimate, device = _plan(source, settings, workspace)
    definition, shapes = source.definition, planner.shapes
    log.info(f"Building {definition.checkpoint.name} with {settings.quant} on the {device.type}: {estimate}")

    described = _describe(settings, tokens, device)
    key = _key(source, settings, described)
    journal = workspace.read_journal()
    if journal and journal.key == key:
        log.info(f"Resuming after {len(journal.done)} of {len(definition.parts)} parts")
    else:
        if journal:
            log.info("Starting again: the unfinished build had other weights, settings or code")
        workspace.clear()
        journal = Journal(key=key, settings=described, formats=planner.formats(tokens, workspace))
        workspace.staged.mkdir(exist_ok=True)
        (workspace.staged / WEIGHTS).write_bytes(b"")
        workspace.write_journal(journal)

    with (workspace.staged / WEIGHTS).open("r+b") as file:
        writer = WeightWriter(file, Layout.of(shapes, journal.formats))
        common = definition, writer, journal.formats, device, tokens
        if settings.quant == "awq":
            streams = _streams(source, tokens, journal, workspace)
            parts: PlainParts = CalibratedParts(*common, streams=streams, coupling=workspace.find)
        else:
            parts = PlainParts(*common)
        for part in progress(estimate.seconds_by_part, "Quantizing", skip=len(journal.done)):
            journal = _write_part(part, parts, journal, workspace)
    return key


def _write_part(part: str, parts: PlainParts, journal: Journal, workspace: Workspace) -> Journal:
    try:
        parts.write(part)
    except QuantizationError as error:
        raise DeltaportError(f"cannot quantize {part}: {error}") from None
    except torch.OutOfMemoryError:
        raise DeltaportError(f"the GPU ran out of memory at {part}. Free some, or add --device cpu") from None
    parts.writer.sync()
    done = (*journal.done, part)
    is_layer = len(done) <= parts.definition.depth  # no other part changes the streams
    if isinstance(parts, CalibratedParts) and is_layer:
        workspace.save(f"stream-{len(done)}", parts.streams)
    journal = journal.model_copy(
        update={
            "done": done,
            "matrix_errors": journal.matrix_errors | parts.matrix_errors,
            "layer_errors": journal.layer_errors | parts.layer_errors,
        }
    )
    workspace.write_journal(journal)
    if is_layer:
        workspace.discard(f"stream-{len(done) - 1}")
    return journal


def _streams(source: Source, tokens: Tensor, journal: Journal, workspace: Workspace) -> Tensor:
    if journal.done:
        return workspace.load(f"stream-{min(len(journal.done), source.definition.depth)}")
    return source.definition.embed(tokens.flatten()).unflatten(0, tokens.shape).repeat(2, 1, 1, 1)


def _describe(settings: Settings, tokens: Tensor, device: torch.device) -> dict[str, JsonValue]:
    """The settings that shape the weights, without any path."""
    described: dict[str, JsonValue] = {"quant": settings.quant}
    if settings.format != "bundle":  # the size of its graph counts towards --max-size
        described["format"] = settings.format
    if settings.quant != "none":
        described |= settings.model_dump(include={"max_size"} if settings.max_size else {"block", "zero_points"})
    if settings.thorough:
        described["thorough"] = True
    if settings.reads_text:
        described["device"] = device.type
        described["calibration"] = {
            "text": "custom" if settings.calibration else "built-in",
            "tokens": tokens.numel(),
            "sha256": hashlib.sha256(tokens.numpy().tobytes()).hexdigest(),
        }
    return described


def _key(source: Source, settings: Settings, described: dict[str, JsonValue]) -> str:
    """Contents count, not dates: a copy can keep a file's date while changing its weights."""
    checkpoint = source.definition.checkpoint
    code = sorted(file for package in (export, quantize) for file in Path(package.__path__[0]).rglob("*.py"))
    code += [settings.definition.expanduser()] if settings.definition else []
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(partial(digest, fresh=True), [*checkpoint.files, *code]))
    return hashlib.sha256(
        json.dumps([described, source.definition.parts, checkpoint.config, torch.__version__, digests]).encode()
    ).hexdigest()
