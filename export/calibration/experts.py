"""Builds a layer's routed experts with one of them in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from export.layers import MLP, Mixture
from quantize.errors import QuantizationError
from quantize.formats import Format
from quantize.layer import LayerCalibration, Result, round_layer
from quantize.products import FastLinears
from quantize.rounding import sample_rows
from quantize.sensitivity import Costs, Sensitivity
from quantize.trials import PlainRounding

FEWEST_TOKENS = 256
"""An expert that the calibration text reaches less often is also shown tokens that went to others."""
MATRICES = ("up", "down")


@dataclass(frozen=True)
class Traffic:
    """What reached the experts: x (tokens, hidden), and `chosen` and `shares` (tokens, active)."""

    x: Tensor
    chosen: Tensor
    shares: Tensor

    @classmethod
    def join(cls, calls: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(call, name) for call in calls]) for name in ("x", "chosen", "shares")))

    def sample(self, index: int) -> Tensor:
        """The tokens to calibrate one expert on."""
        wanted = (self.chosen == index).any(1)
        if (missing := FEWEST_TOKENS - int(wanted.sum())) > 0:
            others = torch.where(~wanted)[0]
            wanted[others[:: max(1, len(others) // missing)][:missing]] = True
        return torch.where(wanted)[0]

    def add_output(self, index: int, expert: MLP, stream: Tensor) -> None:
        """Adds one expert's share to the layer's output (tokens, hidden)."""
        tokens, ranks = torch.where(self.chosen == index)
        output = _run(expert, self.x[tokens]).cpu()
        stream.index_add_(0, tokens, output * self.shares[tokens, ranks, None])


class RoutedExperts:
    """The experts of one layer. In a layer without any, every method does nothing."""

    def __init__(self, layer: nn.Module) -> None:
        self.mixtures = {name: module for name, module in layer.named_modules() if isinstance(module, Mixture)}

    def stacks(self) -> dict[str, Mixture]:
        """The mixture behind each stacked matrix, by its `state_dict` key."""
        return {_key(name, matrix): mixture for name, mixture in self.mixtures.items() for matrix in MATRICES}

    def float_rows(self) -> Iterator[tuple[str, Tensor, int]]:
        """Each expert's weights, with the key of their stack and their first row in it."""
        for name, index, expert in self._each():
            for matrix in MATRICES:
                weight = getattr(expert, matrix).weight
                yield _key(name, matrix), weight, index * len(weight)

    def round(self, formats: Mapping[str, Format]) -> Iterator[Result]:
        for name, index, expert in self._each():
            yield from _stacked(partial(round_layer, expert), formats, name, index)

    @contextmanager
    def muted(self) -> Iterator[list[Traffic]]:
        """Meanwhile the experts add nothing to the layer's output, and each call's traffic is kept."""
        calls: list[Traffic] = []

        def record(*traffic: Tensor) -> Tensor:
            calls.append(Traffic(*(tensor.cpu() for tensor in traffic)))
            return torch.zeros_like(traffic[0])

        with self._setting("stand_in", lambda name: record):
            yield calls

    @property
    def column_scales(self) -> list[Tensor]:
        """The folds that reach the bundle through the experts' weights."""
        return [mixture.experts.column_scales for mixture in self.mixtures.values()]

    def sketched(self) -> AbstractContextManager[None]:
        """Meanwhile the experts give a cheap output that changes with whatever their real one would."""

        def sketch(name: str, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            return x * self.mixtures[name].experts.column_scales * (shares * chosen.cos()).sum(1, keepdim=True)

        return self._setting("stand_in", lambda name: partial(sketch, name))

    def calibrate(
        self,
        formats: Mapping[str, Format],
        seen: list[Traffic],
        expected: list[Traffic],
        stream: Tensor,
        reference: Tensor,
    ) -> Iterator[Result]:
        """Quantizes each expert, and adds what was muted to the layer's outputs (windows, length, hidden).

        `seen` and `stream` are the quantized layer's. `expected` and `reference` are the float layer's, before AWQ.
        """
        if not self.mixtures:
            return
        mixture, *others = self.mixtures.values()
        if others:
            raise QuantizationError("a layer can be calibrated with only one mixture of experts")
        ours, theirs = Traffic.join(seen), Traffic.join(expected)
        seen.clear()
        expected.clear()
        theirs.x.div_(mixture.experts.column_scales.cpu())
        for name, index, expert in self._each():
            theirs.add_output(index, expert, reference.flatten(0, 1))
            original = partial(mixture.experts.expert, index)
            yield from _stacked(partial(_calibrate, expert, ours.x[ours.sample(index)], original), formats, name, index)
            ours.add_output(index, expert, stream.flatten(0, 1))

    @contextmanager
    def priced(self, formats: Mapping[str, Sequence[Format]], calibrated: bool) -> Iterator[dict[str, Costs]]:
        """Pools the gradients that pass the experts meanwhile, and then fills in the costs of their stacks."""
        costs: dict[str, Costs] = {}
        found: dict[str, Sensitivity] = {}

        def watch(key: str, linear: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
            if key not in found:
                found[key] = Sensitivity(linear.out_features, linear.in_features, output.device)
            output.register_hook(partial(found[key].add, inputs[0].detach()))

        def prepare(name: str, expert: MLP) -> None:
            for matrix in MATRICES:
                getattr(expert, matrix).register_forward_hook(partial(watch, _key(name, matrix)))

        with self._setting("prepare", lambda name: partial(prepare, name)):
            yield costs
        for name, mixture in self.mixtures.items():
            typical = mixture.experts.expert(0)
            for matrix in MATRICES:
                key = _key(name, matrix)
                each = found[key].costs(getattr(typical, matrix).weight[found[key].rows()], formats[key], calibrated)
                costs[key] = {form: cost * mixture.router.active for form, cost in each.items()}

    def read_from(self, read: Callable[[str, int, slice], Tensor]) -> None:
        """From now on, takes the weights from `read(key, columns, rows)` in place of the checkpoint."""

        def weights(name: str, index: int) -> tuple[Tensor, Tensor]:
            experts, pair = self.mixtures[name].experts, []
            for matrix in MATRICES:
                stack = getattr(experts, matrix)
                rows = stack.out_features // experts.count
                pair.append(read(_key(name, matrix), stack.in_features, slice(index * rows, (index + 1) * rows)))
            return pair[0], pair[1]

        for name, mixture in self.mixtures.items():
            mixture.experts.read = partial(weights, name)

    def _each(self) -> Iterator[tuple[str, int, MLP]]:
        for name, mixture in self.mixtures.items():
            for index in range(mixture.experts.count):
                yield name, index, mixture.experts.expert(index)

    @contextmanager
    def _setting(self, hook: str, for_mixture: Callable[[str], Callable]) -> Iterator[None]:
        """Sets one of the hooks of `Experts` meanwhile."""
        for name, mixture in self.mixtures.items():
            setattr(mixture.experts, hook, for_mixture(name))
        try:
            yield
        finally:
            for mixture in self.mixtures.values():
                setattr(mixture.experts, hook, None)


def _key(mixture: str, matrix: str) -> str:
    return f"{mixture}.experts.{matrix}.weight"


def _stacked(
    quantize: Callable[[Mapping[str, Format]], Iterable[Result]], formats: Mapping[str, Format], name: str, index: int
) -> Iterator[Result]:
    """Quantizes one expert in the formats of its stacks, and places the results in them."""
    keys = {f"{matrix}.weight": _key(name, matrix) for matrix in MATRICES}
    for result in quantize({own: formats[key] for own, key in keys.items()}):
        yield replace(result, name=keys[result.name], first_row=index * len(result.matrix.codes))


def _calibrate(expert: MLP, x: Tensor, original: Callable[[], MLP], formats: Mapping[str, Format]) -> Iterable[Result]:
    probe = partial(_run, expert, x[sample_rows(len(x), FEWEST_TOKENS)])
    plain = PlainRounding(expert, formats, probe, probe())
    calibration = LayerCalibration(expert)
    with calibration.observing():
        _run(expert, x)
    results = list(calibration.quantize(formats))
    return plain.take_over(original()) if plain.is_better() else results


def _run(expert: MLP, x: Tensor) -> Tensor:
    with FastLinears():
        return expert(x.to(expert.up.weight.device))
