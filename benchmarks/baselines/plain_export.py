"""The plain export: Qwen3.5-0.8B's shape with random 4-bit weights, and one ONNX node for each line of PyTorch.

    python benchmarks/baselines/plain_export.py export DIR [--layers N]    writes the decode and prefill graphs
    python benchmarks/baselines/plain_export.py cpu DIR                    writes the logits that DirectML must match
    python benchmarks/baselines/plain_export.py static|capture DIR         times DirectML, without or with graph capture

Only `export` needs PyTorch. Under Wine, `--count` counts dispatches and copied bytes in place of timing.
"""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime as ort

HIDDEN, VOCABULARY, CONTEXT, CHUNK, ROTARY_PAIRS = 1024, 248320, 2048, 64, 32
INPUTS = ["x", "cos", "sin", "valid", "last", "window", "mask", "write", "keep"]


def feeds(position: int, tokens: int, generator: np.random.Generator) -> list[np.ndarray]:
    """In the order of INPUTS. Whatever depends on the position is a mask or a selecting matrix, so shapes are fixed."""
    positions = position + np.arange(tokens)
    angles = positions[:, None, None] * 1e7 ** (-np.arange(ROTARY_PAIRS) / ROTARY_PAIRS)
    write = np.arange(CONTEXT)[:, None] == positions
    arrays = [
        generator.standard_normal((tokens, HIDDEN)),
        np.cos(angles),
        np.sin(angles),
        np.ones((tokens, 1)),
        np.eye(tokens)[-1:],
        np.eye(tokens + 3)[tokens:],
        np.where(np.arange(CONTEXT) <= positions[:, None], 0, -1e4),
        write,
        ~write.any(1, keepdims=True),
    ]
    return [np.ascontiguousarray(array, np.float32) for array in arrays]


def export(folder: Path, layers: int) -> None:
    import onnx
    import torch
    from plain_model import Model

    torch.manual_seed(0)
    model = Model(layers).eval()
    states = [shape for layer in model.layers for shape in layer.mixer.state_shapes]
    folder.mkdir(parents=True, exist_ok=True)
    for tokens in (1, CHUNK):
        shapes = [feed.shape for feed in feeds(0, tokens, np.random.default_rng(0))] + states
        proto = torch.onnx.export(
            model,
            tuple(map(torch.zeros, shapes)),
            opset_version=21,
            dynamo=True,
            verbose=False,
            input_names=INPUTS + [f"s{index}" for index in range(len(states))],
            output_names=["logits"] + [f"o{index}" for index in range(len(states))],
        ).model_proto
        for node in proto.graph.node:
            for attribute in node.attribute:
                if attribute.name == "allowzero":  # DirectML does not resolve -1 in a shape otherwise
                    attribute.i = 0
        onnx.save(proto, folder / f"t{tokens}.onnx")


class Runner:
    """Both graphs, each bound twice: a call reads one set of states and writes the other."""

    def __init__(self, folder: Path, mode: str) -> None:
        self.device = "cpu" if mode == "cpu" else "dml"
        self.position, self.side, self.generator = 0, 0, np.random.default_rng(0)
        sessions = {tokens: self.open(folder / f"t{tokens}.onnx", mode) for tokens in (1, CHUNK)}
        ports = sessions[1].get_inputs()[len(INPUTS) :]
        states = [[self.zeros(port.shape) for port in ports] for _ in range(2)]
        self.logits, self.calls = self.zeros((1, VOCABULARY)), {}
        for tokens, session in sessions.items():
            inputs = [self.zeros(port.shape) for port in session.get_inputs()[: len(INPUTS)]]
            for side in (0, 1):
                binding, run = session.io_binding(), ort.RunOptions()
                run.add_run_config_entry("gpu_graph_id", str(side + 1))
                binding.bind_ortvalue_output("logits", self.logits)
                for name, value in zip(INPUTS, inputs, strict=True):
                    binding.bind_ortvalue_input(name, value)
                for index, (old, new) in enumerate(zip(states[side], states[1 - side], strict=True)):
                    binding.bind_ortvalue_input(f"s{index}", old)
                    binding.bind_ortvalue_output(f"o{index}", new)
                self.calls[tokens, side] = session, binding, run, inputs

    @staticmethod
    def open(file: Path, mode: str) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("ep.dml.enable_graph_capture", str(int(mode == "capture")))
        provider = "CPUExecutionProvider" if mode == "cpu" else ("DmlExecutionProvider", {"device_id": 0})
        return ort.InferenceSession(file, options, providers=[provider], enable_fallback=0)

    def zeros(self, shape: tuple[int, ...]) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32), self.device, 0)

    def step(self, tokens: int) -> np.ndarray:
        session, binding, run, inputs = self.calls[tokens, self.side]
        for value, feed in zip(inputs, feeds(self.position, tokens, self.generator), strict=True):
            value.update_inplace(feed)
        session.run_with_iobinding(binding, run)
        self.position, self.side = self.position + tokens, 1 - self.side
        return self.logits.numpy().copy()

    def seconds(self, tokens: int) -> float:
        began = perf_counter()
        self.step(tokens)
        return perf_counter() - began


def measure(folder: Path, mode: str, count: bool) -> None:
    ort.disable_telemetry_events()
    if count:
        import d3d12_shim

        d3d12_shim.start_counting()
    began, runner = perf_counter(), Runner(folder, mode)
    logits = np.array([runner.step(tokens) for tokens in (CHUNK, CHUNK, 1, 1)])
    if mode == "cpu":
        np.save(folder / "cpu.npy", logits)
        return
    reference = np.load(folder / "cpu.npy")
    error = np.linalg.norm(logits - reference) / np.linalg.norm(reference)
    print(f"ready in {perf_counter() - began:.1f} s, and {error:.1e} from the CPU's logits", flush=True)
    for name, tokens, steps in (("prefill", CHUNK, 8), ("decode", 1, 64)):
        if count:
            with d3d12_shim.gpu_work() as work:
                runner.step(tokens)
            print(name, dict(work))
        else:
            print(f"{name} {tokens / median(runner.seconds(tokens) for _ in range(steps)):.0f} tok/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("export", "cpu", "static", "capture"))
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--layers", type=int, default=24, metavar="N")
    parser.add_argument("--count", action="store_true")
    arguments = parser.parse_args()
    if arguments.mode == "export":
        export(arguments.folder, arguments.layers)
    else:
        measure(arguments.folder, arguments.mode, arguments.count)
