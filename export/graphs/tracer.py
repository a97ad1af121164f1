"""Runs PyTorch code on tensors without data, and records each operator as ONNX nodes.

`torch.onnx.export` takes seconds a layer and writes nodes that DirectML refuses. This takes milliseconds, and each
operator has one lowering that is known to run there.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from export.graphs.builder import Builder, Node, Value
from export.graphs.lengths import CONTEXT, TOKENS, holds_length, is_dynamic, length_error
from export.graphs.target import Lowering, Target
from runtime.bundle import StoredMatrix, StoredTensor
from runtime.bundle.ports import Port, Weight
from runtime.errors import DeltaportError

_SYMBOLS = {TOKENS: "tokens", CONTEXT: "context"}
_TAKE_SIZES = frozenset(
    {"view", "reshape", "_unsafe_view", "unflatten", "expand", "broadcast_to", "slice", "narrow", "select"}
)
"""The operators that may be given a dynamic length, because their nodes do without its value."""
_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("float32", "float16", "int64", "int32", "uint8", "bool")}
_untraced = torch._C._DisableTorchDispatch
"""For the tracer's own use of PyTorch, which would otherwise come back to it."""

_LOWERINGS: dict[str, tuple[Lowering, bool]] = {}


def lowers(*names: str, infer: bool = True) -> Callable[[Lowering], Lowering]:
    """Registers a lowering. With `infer`, it finds the shape and type of its result in `tracer.result`."""

    def register(lowering: Lowering) -> Lowering:
        _LOWERINGS.update(dict.fromkeys(names, (lowering, infer)))
        return lowering

    return register


@dataclass(frozen=True)
class Spec:
    shape: Sequence[int]
    dtype: torch.dtype


@dataclass(frozen=True)
class Packed:
    """The traced tensors behind a quantized matrix. All have the matrix's leading axes."""

    layout: StoredMatrix
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)


class Tracer(TorchDispatchMode):
    """Traced tensors live on the meta device. Operators on constants alone are computed at once, on the CPU."""

    _specs: dict[object, Any] = {}

    def __init__(self, target: Target, tensors: Mapping[str, StoredTensor], matrices: Mapping[str, StoredMatrix]):
        super().__init__()
        self.target, self.tensors, self.matrices = target, tensors, matrices
        self.builder = Builder()
        self.result: Any = None
        """The shape and type of what the operator being lowered returns."""
        self._meanings: dict[int, tuple[Tensor, str | Packed]] = {}
        self._twins: dict[int, Tensor] = {}
        """What stands for each stored weight that has data, so that it is not taken for a constant."""
        self.origins: dict[int, tuple[str, int]] = {}
        """The stored name and the first row of each tensor that stands for a weight, by its `id`."""
        self._input_names = {name: f"w{at}" for at, name in enumerate(tensors)} if target.weights_as_inputs else {}
        """A port says which weight it is. The weights' own names would be a third of a graph's bytes."""
        self.traced: dict[str, Tensor] = {}
        self.ports: dict[str, Port] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and PyTorch's guard against that would slow every operator down."""
        return False

    def input(
        self, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32, port: Port | None = None
    ) -> Tensor:
        if port:
            self.ports[name] = port
        return self._tensor(self.builder.declare(_value(Spec(shape, dtype)), name), Spec(shape, dtype))

    def loaded_as(self, weight: Tensor, like: Spec, form: str = "stored") -> Tensor | None:
        """A weight that is a graph input, as the runtime converts it while loading. None for any other tensor."""
        if not weight.is_meta or not isinstance(port := self.ports.get(name := self.name(weight)), Weight):
            return None
        if port.form != "stored":
            return None
        converted = Weight.model_validate(port.model_dump() | {"form": form})
        return self.input(
            f"{name}@{_value(like).dtype if form == 'stored' else form}", like.shape, like.dtype, converted
        )

    def maker(self, x: Tensor) -> Node | None:
        return self.builder.makers.get(self.name(x)) if x.is_meta else None

    def bind(self, tensor: Tensor, name: str, first_row: int | None = None) -> Tensor:
        """Lets a tensor without data stand for the stored weight `name`, or for its rows from `first_row` on."""

        def stored(name: str) -> Tensor:
            entry, port = self.tensors[name], Weight(tensor=name, first_row=first_row or 0)
            name = self._input_names.get(name, name)
            if first_row is not None:
                entry, name = entry.rows(first_row, len(tensor)), f"{name}@{first_row}+{len(tensor)}"
            if not self.target.weights_as_inputs:
                self.builder.external[name] = entry
            dtype = (
                torch.float32 if entry.dtype == "float16" and not self.target.halves else getattr(torch, entry.dtype)
            )
            return self.input(name, entry.shape, dtype, port if self.target.weights_as_inputs else None)

        if not tensor.is_meta:  # the definition made it up, but calibration may have changed it since
            tensor = self._twins.setdefault(id(tensor), tensor.to("meta"))
        self.origins[id(tensor)] = name, first_row or 0
        if (layout := self.matrices.get(name)) is None:
            self._meanings[id(tensor)] = tensor, self.name(stored(name))
            return tensor
        zeros = stored(f"{name}.zeros") if f"{name}.zeros" in self.tensors else None
        return self.pack(tensor, Packed(layout, stored(f"{name}.codes"), stored(f"{name}.scales"), zeros))

    def pack(self, tensor: Tensor, packed: Packed) -> Tensor:
        self._meanings[id(tensor)] = tensor, packed
        return tensor

    def packed(self, tensor: Tensor) -> Packed | None:
        _, meaning = self._meanings.get(id(tensor), (None, None))
        return meaning if isinstance(meaning, Packed) else None

    def name(self, value: Tensor | Sequence[int] | int | None) -> str:
        """The ONNX name of a traced tensor or a constant. Plain integers become int64, and None an omitted input."""
        if value is None:
            return ""
        if not isinstance(value, Tensor):
            return self.builder.constant(np.array(value, np.int64))
        if not value.is_meta:
            dtype = numpy_dtype(value.dtype)
            array = np.array(value.numpy(force=True), dtype)
            if array.dtype == np.float32 and array.size >= 1024 and np.array_equal(array, array != 0):
                mask = self.builder.constant(array != 0)  # a quarter of the bytes, and ONNX Runtime folds the cast
                return self.builder.add("Cast", [mask], [_value(value)], to=TensorProto.FLOAT)[0]
            return self.builder.constant(array)
        _, meaning = self._meanings.get(id(value), (None, None))
        if not isinstance(meaning, str):
            kind = "a quantized weight outside a linear layer" if meaning else "a tensor that is no parameter or buffer"
            raise DeltaportError(f"the model uses {kind}, of shape {list(value.shape)}")
        return meaning

    def emit(self, op: str, *inputs: Any, like: Any, **attributes: Any) -> Any:
        """Adds a node whose result, or list of results, has the shape and type of `like`."""
        specs = like if isinstance(like, list) else [like]
        with _untraced():
            names = self.builder.add(op, [self.name(each) for each in inputs], [_value(s) for s in specs], **attributes)
            results = [self._tensor(name, spec) for name, spec in zip(names, specs, strict=True)]
        return results if isinstance(like, list) else results[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name.replace("aten::", "")
        if name == "empty":
            return func(*args, **kwargs)
        if self._twins:
            args, kwargs = tree_map_only(Tensor, lambda x: self._twins.get(id(x), x), (args, kwargs))
        values = [*args, *kwargs.values()]
        constant = name in {"new_zeros", "new_ones", "new_full"} or not _any_traced(values)
        if (constant or name not in _TAKE_SIZES) and holds_length(values):
            raise length_error(func)
        if constant:
            return _constant(func, args, kwargs)
        with self:
            for lowering, infer in ((self.target.lowerings.get(name), False), _LOWERINGS.get(name, (None, False))):
                if lowering and _accepts(lowering, len(args), tuple(kwargs)):
                    self.result = self._infer(func, args, kwargs) if infer else None
                    if (result := lowering(self, *args, **kwargs)) is not NotImplemented:
                        return result
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func._schema.is_mutable:
            raise DeltaportError(f"the model uses {func}, which changes a tensor in place. Make a new one instead")
        how = f" for {', '.join(kwargs) or 'these arguments'}" if name in _LOWERINGS else ""
        raise DeltaportError(f"the model uses {func}, which has no lowering to ONNX{how}")

    def _infer(self, func: Any, args: Any, kwargs: Any) -> Any:
        key = func, _signature(args), _signature(list(kwargs.items()))
        if key not in self._specs:
            with _untraced():
                result = func(*_without_data(args), **{key: _without_data(each) for key, each in kwargs.items()})
            many = isinstance(result, list | tuple)
            self._specs[key] = [Spec(r.shape, r.dtype) for r in result] if many else Spec(result.shape, result.dtype)
        return self._specs[key]

    def _tensor(self, name: str, spec: Spec | Tensor) -> Tensor:
        if name not in self.traced:
            tensor = self.traced[name] = torch.empty(tuple(spec.shape), dtype=spec.dtype, device="meta")
            self._meanings[id(tensor)] = tensor, name
        return self.traced[name]


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _DTYPES:
        raise DeltaportError(f"the model computes in {dtype}, but graphs have only {', '.join(map(str, _DTYPES))}")
    return _DTYPES[dtype]


@cache
def _accepts(lowering: Lowering, arguments: int, options: tuple[str, ...]) -> bool:
    """An operator's overloads share its name. A lowering serves those whose arguments it has parameters for."""
    try:
        inspect.signature(lowering).bind("tracer", *range(arguments), **dict.fromkeys(options))
    except TypeError:
        return False
    return True


def _value(spec: Spec | Tensor) -> Value:
    shape = tuple(_SYMBOLS.get(size, "") if is_dynamic(size) else size for size in spec.shape)
    return Value(numpy_dtype(spec.dtype), shape)


def _any_traced(values: Sequence[Any]) -> bool:
    return any(v.is_meta if isinstance(v, Tensor) else isinstance(v, list | tuple) and _any_traced(v) for v in values)


def _constant(func: Any, args: Any, kwargs: Any) -> Any:
    if torch.Tag.nondeterministic_seeded in func.tags:
        raise DeltaportError(f"the model uses {func}, but a graph draws no random numbers")
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = kwargs | {"device": torch.device("cpu")}
    return func(*(torch.device("cpu") if isinstance(arg, torch.device) else arg for arg in args), **kwargs)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return [_without_data(each) for each in value] if isinstance(value, list | tuple) else value
