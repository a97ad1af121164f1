"""For each engine, how to make its model and how to time it."""

import json
import shlex
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers import BASELINES, PROMPT, REPLY, best_speed, time_deltaport, time_genai, time_llama_cpp

GENAI, LLAMA_CPP = "genai", "llama.cpp"
GENAI_SETTINGS = [["validationMode=disabled", f"maxNumPendingDispatches={count}"] for count in (16, 64, 128)]

Timing = tuple[float, float, Any]
"""Tokens a second for prefill and for decoding, and all that the engine reported."""


@dataclass(frozen=True)
class Shape:
    config: Path
    layers: int | None
    work: Path

    @property
    def name(self) -> str:
        stem = self.config.parent.name if self.config.name == "config.json" else self.config.stem
        return f"{stem}-{self.layers}-layers" if self.layers else stem

    @property
    def folder(self) -> Path:
        return self.work / self.name

    @property
    def flags(self) -> list[str]:
        return [f"--layers={self.layers}"] if self.layers else []

    @property
    def cost(self) -> int:
        """Roughly its weights, which building takes time in proportion to."""
        config = json.loads(self.config.read_bytes())
        text = config.get("text_config", config)
        layers = self.layers or text["num_hidden_layers"]
        return text["hidden_size"] * (text["vocab_size"] + 16 * text["hidden_size"] * layers)


@dataclass(frozen=True)
class Contestant:
    label: str
    model: str
    """Its file or folder, in a shape's folder. Contestants with the same one share it."""
    recipe: Callable[[Shape, Path, Path], list[object]]
    """From a shape, its checkpoint and a target, the command that makes the model."""
    time: Callable[[Path], Timing]
    shapes: tuple[str, ...] = ("",)

    def runs(self, shape: Shape) -> bool:
        return any(text in shape.name for text in self.shapes)


def deltaport(label: str, settings: list[str], timeout: float) -> Contestant:
    given = {"provider": "webgpu", "python": "", "builder": "", "shapes": ""}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or name not in given:
            raise SystemExit(f"--deltaport {label}: {setting!r} must start with one of {'=, '.join(given)}=")
        given[name] = value
    python, builder = (shlex.split(given[name]) or [sys.executable] for name in ("python", "builder"))

    def recipe(shape: Shape, checkpoint: Path, target: Path) -> list[object]:
        return [*builder, "-m", "export.build", checkpoint, "-o", target, "--quant", "rtn", "--no-check", "--no-vision"]

    def time(bundle: Path) -> Timing:
        found = time_deltaport(python, bundle, "--provider", given["provider"], "--depths", PROMPT, timeout=timeout)
        return *speeds(found), found

    model = f"bundle-{zlib.crc32(given['builder'].encode()):08x}" if given["builder"] else "bundle"
    return Contestant(label, model, recipe, time, tuple(given["shapes"].split(",")))


def genai(python: list[str], timeout: float) -> Contestant:
    def recipe(shape: Shape, checkpoint: Path, target: Path) -> list[object]:
        return [*python, BASELINES / "genai_model.py", checkpoint, target]

    def time(folder: Path) -> Timing:
        """A process keeps the first settings that the provider gets, so each has its own."""
        found = {
            " ".join(each): time_genai(python, folder, "--webgpu", *each, timeout=timeout) for each in GENAI_SETTINGS
        }
        prefill, decode = zip(*map(speeds, found.values()), strict=True)
        return max(prefill), max(decode), found

    return Contestant(GENAI, "genai", recipe, time)


def llama_cpp(program: str, timeout: float) -> Contestant:
    def recipe(shape: Shape, checkpoint: Path, target: Path) -> list[object]:
        return [sys.executable, BASELINES / "llama_cpp_model.py", shape.config, target, *shape.flags]

    def time(file: Path) -> Timing:
        """Each setting runs twice, as the first run compiles shaders. Naming the device rules out the CPU."""
        run = partial(
            time_llama_cpp, program, file, "-dev", "Vulkan0", "-fa", "on,on,off,off", "-r", 3, timeout=timeout
        )
        tests = run("-p", PROMPT, "-n", 0) + run("-p", 0, "-n", REPLY, "-d", PROMPT)
        return best_speed(tests, PROMPT, 0, 0), best_speed(tests, 0, REPLY, PROMPT), tests

    return Contestant(LLAMA_CPP, "q4_0.gguf", recipe, time)


def speeds(found: dict[str, Any]) -> tuple[float, float]:
    return found["prefill_tokens_per_second"], found["decode_tokens_per_second"][str(PROMPT)]
