"""The second stage of a build: graphs and a manifest around the weights, a check, and the rename."""

import gc
import logging
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from pydantic import JsonValue
from torch import Tensor

from export.calibration.layerwise import FloatModel, StoredModel
from export.genai.config import write_configs
from export.genai.folder import GRAPH
from export.genai.session import Reader
from export.graphs import write_decoder, write_programs
from export.graphs.targets import genai
from export.origin import origin
from export.pipeline.excerpt import GENAI, cpu_session
from export.pipeline.layout import Layout, Shapes
from export.pipeline.parity import check_graphs, check_tower
from export.pipeline.scoring import Scores, compare, logit_rows, streamed_rows
from export.pipeline.settings import Settings, pick_device
from export.pipeline.source import Source
from export.pipeline.workspace import Workspace
from export.tokenizer import ChatFiles
from quantize.corpus import built_in_held_out
from runtime import Model
from runtime.bundle import MANIFEST, WEIGHTS, Bundle, Manifest, Program, Record
from runtime.bundle.integrity import digest
from runtime.engine import selftest
from runtime.engine.tower import probe, sample
from runtime.errors import DeltaportError
from runtime.limits import memory_limit, return_freed_memory
from runtime.providers.device import VERSION

log = logging.getLogger(__name__)

QUESTION, OPENING = "What is a violin?", "A violin is"
CHECK_WINDOW, REPLY_TOKENS = 256, 32
LARGEST_LOADED, LOADABLE_SHARE = 3 * 10**9, 0.4
"""A bundle above these bytes, or this share of the memory, is checked a layer at a time in PyTorch. The runtime needs
about twice a bundle's size, and a build's memory must not grow with the model's depth."""
LARGEST_SCORED = 3 * 10**8
"""A larger bundle is loaded only for its sample reply. All its logits would take half a gigabyte more."""


class Check(Record):
    """What the build found out about its own bundle."""

    scores: Scores
    prompt: str
    reply: str | None
    """None if the build could not load the model, and its weights were measured in PyTorch."""


@torch.no_grad()
def assemble(source: Source, settings: Settings, workspace: Workspace, key: str) -> None:
    """Finishes the work for which `write_weights` returned `key`."""
    definition, folder, journal = source.definition, workspace.staged, workspace.read_journal()
    if journal is None or (journal.key, list(journal.done)) != (key, definition.parts):
        raise DeltaportError(f"another build has changed the work in {workspace.folder}")
    workspace.unstage()
    log.info("Writing the graphs")
    shapes = Shapes.of(definition)
    layout = Layout.of(shapes, journal.formats)
    report: dict[str, JsonValue] = {
        "settings": journal.settings,
        "origin": origin(definition.checkpoint),
        "layer_errors": {name: float(f"{error:.3g}") for name, error in journal.layer_errors.items()},
        "matrix_errors": {name: float(f"{error:.3g}") for name, error in journal.matrix_errors.items()},
    }
    programs = _write_graphs(source, settings, layout, folder)
    source.chat.write(folder)
    manifest = Manifest(
        name=definition.checkpoint.name,
        architecture=definition.architecture,
        vocabulary=source.chat.vocabulary,
        max_context=definition.max_context,
        chat=source.chat.settings,
        vision=definition.tower.vision if definition.tower else None,
        files=_digests(folder),
        tensors=layout.tensors,
        matrices=layout.matrices,
        programs=programs,
        build=report,
    )

    bundle, device = Bundle(folder, manifest), pick_device(settings.device)
    stored = StoredModel(definition, device, bundle)
    if settings.format == "bundle":
        picture = sample(stored.see(probe(manifest.vision)).cpu().numpy()) if manifest.vision else None
        selftest.record(bundle, partial(_logits, stored), picture)
    checked = _checked(bundle, settings)
    check_graphs(StoredModel(definition, torch.device("cpu"), bundle), Layout.of(shapes, {}), checked)
    if manifest.vision:
        check_tower(bundle)
    write = workspace.write_manifest if settings.format == "bundle" else workspace.write_record
    write(manifest := manifest.model_copy(update={"files": _digests(folder)}))
    if settings.check:
        # A build without calibration is meant to be quick, and so is its check.
        windows = source.windows(built_in_held_out(), CHECK_WINDOW, 4 if settings.reads_text else 1, least=2)
        loadable = bool(checked) and layout.nbytes <= min(LARGEST_LOADED, LOADABLE_SHARE * memory_limit()[0])
        scored = bundle if loadable and layout.nbytes <= LARGEST_SCORED else stored
        scores = _score(source, windows, FloatModel(definition, device), scored)
        prompt = QUESTION if source.chat.has_template else OPENING
        check = Check(scores=scores, prompt=prompt, reply=_reply(source, bundle, prompt) if loadable else None)
        write(manifest.model_copy(update={"build": report | {"check": check.model_dump()}}))
    gc.collect()  # Windows renames no folder in which a file is still mapped
    workspace.publish()


def _write_graphs(source: Source, settings: Settings, layout: Layout, folder: Path) -> dict[str, Program]:
    model = source.definition, layout.tensors, layout.matrices, source.chat.vocabulary
    if settings.format == "bundle":
        return write_programs(*model, folder, digest(folder / WEIGHTS))
    write_decoder(*model, folder)
    write_configs(source.definition, source.chat, folder)
    return {}


def _checked(bundle: Bundle, settings: Settings) -> list[str]:
    """The programs to run. For a GPU's, a family's own tests and each device's self-test can stand in."""
    if settings.format == "genai":
        if genai.runs_on(VERSION, onnx.load(bundle.folder / GRAPH, load_external_data=False)):
            return [GENAI]
        log.warning("The graph will not be run: this ONNX Runtime is too old for it. Only the weights can be checked")
        return []
    thorough = settings.check or settings.definition is not None
    return [
        name
        for name, program in bundle.manifest.programs.items()
        if program.onnxruntime <= VERSION and (thorough or program.provider == "cpu")
    ]


def _digests(folder: Path) -> dict[str, str]:
    return {name: digest(folder / name) for name in sorted(file.name for file in folder.iterdir()) if name != MANIFEST}


def _logits(model: StoredModel, tokens: list[int], positions: list[int]) -> np.ndarray:
    (states,) = model.last_states([torch.tensor(tokens)], "Recording the self-test")
    return model.logits(states[positions]).cpu().numpy()


def _score(source: Source, windows: Tensor, reference: FloatModel, built: Bundle | StoredModel) -> Scores:
    first = windows.shape[1] // 2
    expected = [states[first:] for states in reference.last_states(list(windows), "Checking")]
    if isinstance(built, StoredModel):
        found = (
            logit_rows(built, states[first:]) for states in built.last_states(list(windows), "Checking the weights")
        )
    elif built.manifest.programs:
        model = _load(built)
        found = (streamed_rows(model.stream_logits(tokens.tolist()), first) for tokens in windows)
    else:
        session = _decoder_session(built)
        found = (streamed_rows([Reader(session).read(tokens.numpy())], first) for tokens in windows)
    positions = [
        compare(logit_rows(reference, states), logits, tokens[first + 1 :], source.chat.vocabulary)
        for tokens, states, logits in zip(windows, expected, found, strict=True)
    ]
    if not torch.cat(positions).isfinite().all():
        raise DeltaportError("the built model computes NaN or infinite logits")
    return Scores.of(torch.cat(positions))


def _load(bundle: Bundle) -> Model:
    return_freed_memory()  # the runtime allocates in other threads, which cannot reuse it
    context = min(CHECK_WINDOW, bundle.manifest.max_context or CHECK_WINDOW)
    return Model.load(bundle.folder, "cpu", context=context, speculate=False)


def _decoder_session(bundle: Bundle) -> ort.InferenceSession:
    return cpu_session((bundle.folder / GRAPH).read_bytes(), bundle.folder)


def _reply(source: Source, bundle: Bundle, prompt: str) -> str:
    if not bundle.manifest.programs:
        return _decoder_reply(Reader(_decoder_session(bundle)), source.chat, prompt)
    model = _load(bundle)
    if model.tokenizer.template is None:
        pieces = model.complete(prompt, REPLY_TOKENS, temperature=0)
    else:
        pieces = model.chat([{"role": "user", "content": prompt}], REPLY_TOKENS, temperature=0, reasoning_budget=0)
    return "".join(piece.text for piece in pieces).strip()


def _decoder_reply(reader: Reader, chat: ChatFiles, prompt: str) -> str:
    tokenizer, reply = chat.tokenizer, list[int]()
    if chat.has_template:
        unread = tokenizer.encode_chat([{"role": "user", "content": prompt}], **tokenizer.template_variables(False))
    else:
        unread = tokenizer.text_prompt(prompt, CHECK_WINDOW).tokens
    while len(reply) < REPLY_TOKENS:
        unread = [int(reader.read(np.array(unread, np.int64))[-1].argmax())]
        if unread[0] in chat.settings.stop_tokens:
            break
        reply += unread
    return tokenizer.decode(reply).strip()
