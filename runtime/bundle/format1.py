"""Reads a manifest of format 1, in which the names of ports and graphs said what they were."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from runtime.bundle.integrity import digest, require
from runtime.bundle.manifest import SELF_TEST, TOKENIZER, WEIGHTS, FileName, Graph, Program, StoredTensor
from runtime.bundle.ports import Cache, Feed, Next, Port, Signal, State, Tape, Weight

_SIGNALS = ("count", "slots", "zero", "hidden", "last", "logits", "candidates", "best")
_SLAB_WEIGHTS = 2**25
"""DirectML's head took the output table in runs of rows that hold this many weights."""
_VERIFY_WIDTH = 16


class _State(BaseModel):
    dtype: Literal["float32", "float16"]
    shape: tuple[int, ...] | tuple[int, int, Literal["context"], int]
    in_place: bool = False


class _Program(BaseModel):
    provider: Literal["cpu", "dml"]
    needs: tuple[Literal["LinearAttention"], ...] = ()
    widths: tuple[int, ...]
    speculates: bool
    states: dict[str, _State]
    graphs: dict[Annotated[str, Field(pattern=r"^[a-z]+(-\d+)?$")], FileName]


class _Manifest(BaseModel):
    """The fields that a migration reads."""

    fingerprint: str
    tensors: dict[str, StoredTensor]
    programs: dict[str, _Program]


def migrate(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The fields of today's manifest. Only the weights had a digest, so the other files are taken as they are."""
    old = _Manifest.model_validate(fields)
    graphs = [file for program in old.programs.values() for file in program.graphs.values()]
    files = {name: digest(require(folder, name)) for name in dict.fromkeys([TOKENIZER, SELF_TEST, *graphs])}
    programs = {name: _program(program, old, folder) for name, program in old.programs.items()}
    kept = {key: value for key, value in fields.items() if key != "fingerprint"}
    return kept | {"files": files | {WEIGHTS: old.fingerprint}, "programs": programs}


def _program(old: _Program, manifest: _Manifest, folder: Path) -> Program:
    padded = old.provider == "dml"
    ports: dict[str, Port] = {name: Signal.model_validate({"kind": name}) for name in _SIGNALS}
    ports["feed"] = Feed(numbers=("slot",))
    for name, state in old.states.items():
        ports[name], ports[f"next.{name}"] = _state(state), Next(of=name)
    if "commit" in old.graphs:
        tapes = re.findall(rb"tape\.\d+", (folder / old.graphs["commit"]).read_bytes())
        ports |= dict.fromkeys(map(bytes.decode, tapes), Tape())
    return Program(
        provider=old.provider,
        onnxruntime=(1, 25, 1) if old.needs else (),
        padded=padded,
        widths=old.widths,
        speculates=old.speculates,
        vendor_kernels=old.speculates,  # only the plain programs did not speculate
        fingerprint=manifest.fingerprint,
        graphs=tuple(_graph(name, file, padded) for name, file in old.graphs.items()),
        ports=ports | (_weights(manifest.tensors) if padded else {}),
    )


def _state(old: _State) -> Port:
    if "context" in old.shape:
        return Cache.model_validate({"dtype": old.dtype, "heads": old.shape[1], "size": old.shape[3]})
    return State.model_validate(old.model_dump())


def _graph(name: str, file: str, padded: bool) -> Graph:
    role, _, width = name.partition("-")
    only_width = _VERIFY_WIDTH if padded and role == "commit" else width or None
    return Graph.model_validate({"role": role, "width": only_width, "file": file})


def _weights(tensors: dict[str, StoredTensor]) -> dict[str, Port]:
    """Every name that a DirectML graph may have given a weight."""
    slab = _SLAB_WEIGHTS // tensors["head.embedding_scale"].shape[0]
    ports: dict[str, Port] = {}
    for name, tensor in tensors.items():
        ports[name] = Weight(tensor=name)
        if name.endswith(".codes"):
            ports[f"{name}@wide"] = Weight(tensor=name, form="widened")
        if name.startswith("output.weight"):
            ports |= {f"{name}@{row}": Weight(tensor=name, first_row=row) for row in range(0, tensor.shape[0], slab)}
    return ports
