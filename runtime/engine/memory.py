"""The most memory that a program takes on its device, from shapes alone. docs/troubleshooting.md has measurements."""

import math

from runtime.bundle import Manifest, Program
from runtime.bundle.ports import EXPERT_SLAB, SLAB, Weight
from runtime.bundle.vision import TOWER
from runtime.bundle.weights import EMBEDDING_SCALE
from runtime.limits import memory_limit
from runtime.providers.adapters import usable_bytes
from runtime.providers.device import Device

MAX_CONTEXT = 2**21
"""Well within what two digits of a position can count."""
_LEAST_CONTEXT = 4096
_SHARE = 0.8
"""The rest of the memory is for the system, other programs and kept states."""
MIB = 1 << 20
_REPACKED = 1.7
"""The CPU's copy of a quantized matrix has float32 scales and sums, and the first copy lives until it is made."""
_ACTIVATION_BYTES = 22
"""For each token of a call, and each row of the tallest matrix."""
_ATTENTION_CACHES = 20
"""Attention over a prompt takes about as much scratch memory as this many caches."""
_TOWER_SCRATCH = 512 * MIB
_UNPACKED_BYTES = 3
"""For each weight of DirectML's largest product: its float16 copy, and a smaller one that overlaps it."""


def needed_bytes(manifest: Manifest, program: Program, context: int) -> int:
    states = sum(4 * math.prod(state.shape) for state in program.states.values())
    caches = [cache.nbytes(context) for cache in program.caches.values()]
    held = _weights(manifest, program) + (3 if program.graph("advance") else 2) * states + sum(caches)
    held += _tower(manifest)
    if program.provider == "cpu":
        return held + sum(caches) // 2 + 256 * MIB  # the old caches live until the new ones are filled
    return held + _ATTENTION_CACHES * max(caches, default=0) + _scratch(manifest, program)


def longest_context(manifest: Manifest) -> int:
    return min(manifest.max_context or MAX_CONTEXT, MAX_CONTEXT)


def default_context(device: Device, program: Program) -> int:
    """The model's own, or else the largest power of two that fits. What is free at the moment has no say in it."""
    manifest = device.bundle.manifest
    context = longest_context(manifest)
    if not program.caches or needed_bytes(manifest, program, context) <= _SHARE * device.adapter.dedicated_bytes:
        return context
    room = _SHARE * (memory_limit()[0] if device.provider == "cpu" else usable_bytes(device.adapter))
    while context > _LEAST_CONTEXT and needed_bytes(manifest, program, context) > room:
        context = 1 << (context - 1).bit_length() - 1
    return context


def _weights(manifest: Manifest, program: Program) -> int:
    if program.provider == "cpu":
        tensors = (tensor for name, tensor in manifest.tensors.items() if not name.startswith(("embedding.", TOWER)))
        return int(sum(tensor.nbytes * (1 if tensor.dtype == "float32" else _REPACKED) for tensor in tensors))
    forms = {port.tensor: port.form for port in program.ports.values() if isinstance(port, Weight)}
    text = {name: form for name, form in forms.items() if not name.startswith(TOWER)}
    return sum(manifest.tensors[name].nbytes * (2 if form == "widened" else 1) for name, form in text.items())


def _tower(manifest: Manifest) -> int:
    """From the first picture on."""
    weights = sum(tensor.nbytes for name, tensor in manifest.tensors.items() if name.startswith(TOWER))
    return weights + min(2 * weights, _TOWER_SCRATCH)


def _scratch(manifest: Manifest, program: Program) -> int:
    rows, weights = 0, 0
    for name, matrix in manifest.matrices.items():
        if name.startswith("layers."):
            *stack, blocks = manifest.tensors[f"{name}.scales"].shape
            columns = blocks * matrix.block
            size, routed = math.prod(stack) * columns, ".experts." in name
            size = min(size, EXPERT_SLAB) if routed else size
            rows, weights = max(rows, size // columns), max(weights, size if routed else min(size, SLAB))
    activations = _ACTIVATION_BYTES * rows * max(program.widths)
    if program.provider == "webgpu":
        return activations + 400 * MIB
    # On DirectML each graph keeps its own: the bodies of four widths, two heads, and for guessing about three more.
    bodies = 4 + 3 * (program.graph("draft") is not None)
    return activations + bodies * _UNPACKED_BYTES * weights + 2 * 2 * min(SLAB, _table_weights(manifest))


def _table_weights(manifest: Manifest) -> int:
    return manifest.table_rows * manifest.tensors[EMBEDDING_SCALE].shape[0]
