"""Whatever the types and arguments, a traced operator gives PyTorch's result or is refused."""

import math
import random
import warnings

import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F

from export.graphs.lengths import TOKENS
from export.graphs.targets import TARGETS
from export.graphs.tracer import Tracer
from runtime import DeltaportError

ROWS, DRAWS = 5, 100
TYPES = [torch.float32, torch.float16, torch.int32, torch.int64, torch.uint8, torch.bool]
NUMBERS = [0, 1, 2, 3, -1, 2.0, 2.5, -0.5, True, 300, 1e-7, 1e5]


class Draw:
    """Operands for one case, which are the same whether `inputs` are traced or real."""

    def __init__(self, seed, inputs):
        self.random, self.inputs = random.Random(seed), inputs

    def of(self, *choices):
        return self.random.choice(choices)

    def rows(self):
        return self.of(*self.inputs)

    def tensor(self):
        """Rows, a column, one row or one element."""
        return self.rows()[self.of((), (), (), (slice(None), slice(1, 2)), 1, (2, 3))]

    def number(self):
        return self.of(*NUMBERS)

    def operand(self):
        constant = torch.tensor(self.of(2.5, 3, [0, 1.5, 2, 3] * 2), dtype=self.of(*TYPES, torch.float64))
        return self.of(self.tensor(), self.tensor(), self.number(), self.number(), constant)

    def dtype(self):
        return self.of(*TYPES, torch.bfloat16, torch.float64, torch.int8)

    def axis(self):
        return self.of(0, 1, -1, -2)

    def place(self):
        return self.of(None, 0, 1, 3, -1, -2, 100)

    def indices(self):
        return self.inputs[0].topk(3).indices

    def maybe(self, **options):
        return {name: value for name, value in options.items() if self.of(False, True)}


def unary(name):
    return lambda d: getattr(torch, name)(d.tensor())


def binary(name):
    return lambda d: getattr(torch, name)(d.tensor(), d.operand())


def reduction(name, **options):
    return lambda d: getattr(d.tensor(), name)(**d.maybe(dim=d.axis(), keepdim=True, **options))


UNARY = "neg abs exp log sqrt rsqrt reciprocal floor round sin cos tanh sigmoid relu erf square t squeeze flatten"
OPERATORS = {name: unary(name) for name in UNARY.split()}
OPERATORS |= {name: binary(name) for name in ["mul", "maximum", "minimum", "lt", "le", "gt", "ge", "eq", "clamp_min"]}
OPERATORS |= {name: reduction(name) for name in ("amax", "amin", "argmax")}
OPERATORS |= {
    "add": lambda d: torch.add(d.operand(), d.tensor(), **d.maybe(alpha=d.of(1, 2))),
    "sub": lambda d: d.of(torch.sub, torch.rsub)(d.tensor(), d.operand(), **d.maybe(alpha=d.of(1, 2))),
    "div": lambda d: torch.div(d.tensor(), d.operand(), **d.maybe(rounding_mode=d.of(None, "floor", "trunc"))),
    "number over": lambda d: d.number() / d.tensor(),
    "pow": lambda d: d.tensor() ** d.of(0, 2, 3, 0.5, -1.0, d.tensor()),
    "power of": lambda d: d.of(2, 1.5) ** d.tensor(),
    "decimals": lambda d: d.tensor().round(**d.maybe(decimals=d.of(0, 1))),
    "activation": lambda d: d.of(F.silu, F.gelu, F.relu)(d.tensor()),
    "softplus": lambda d: F.softplus(d.tensor(), **d.maybe(beta=d.of(2, 0.5), threshold=1)),
    "clamp": lambda d: d.tensor().clamp(**d.maybe(min=d.operand(), max=d.operand())),
    "where": lambda d: torch.where(d.tensor() > 1, d.operand(), d.operand()),
    "masked_fill": lambda d: d.rows().masked_fill(d.tensor() > 1, d.operand()),
    "to": lambda d: d.tensor().abs().to(d.dtype()).to(d.dtype()),
    "type_as": lambda d: d.tensor().abs().type_as(d.tensor()),
    "view": lambda d: d.rows().view(d.of(d.dtype(), (-1, 2, 4), (-1,))),
    "expand": lambda d: d.tensor().expand(*d.of([], [2]), len(d.rows()), 8),
    "repeat": lambda d: d.tensor().repeat(d.of((1, 2), (2, 1), (2, 1, 3), (1, 1, 1))),
    "slice": lambda d: d.rows()[:, d.place() : d.place() : d.of(1, 2, 3)],
    "slice rows": lambda d: d.rows()[d.place() : d.place() : d.of(1, 1, 2)],
    "split": lambda d: d.of(torch.split, torch.chunk)(d.tensor(), d.of(2, 3, [3, 5]), d.axis())[-1],
    "unbind": lambda d: d.tensor().unbind(d.axis())[-1],
    "join": lambda d: d.of(torch.cat, torch.stack)([d.rows(), d.of(d.rows(), torch.tensor([]))], d.axis()),
    "pad": lambda d: F.pad(d.rows(), d.of((1, 2), (-1, 2), (0, 0, 2, 0)), value=d.of(0, 1, 2.5)),
    "index_select": lambda d: d.tensor().index_select(d.axis(), torch.tensor(d.of(0, [0], [4, 0, 2]))),
    "embedding": lambda d: F.embedding(d.indices(), torch.arange(16).view(8, 2).to(d.dtype())),
    "gather": lambda d: d.rows().gather(1, d.indices()),
    "scatter": lambda d: d.rows().scatter(1, d.indices(), d.of(2, d.inputs[0], *[d.inputs[0][:, :3]] * 9)),
    "topk": lambda d: d.tensor().topk(2, d.axis(), **d.maybe(largest=False)).values,
    "sum": lambda d: d.tensor().abs().sum(**d.maybe(dim=d.axis(), keepdim=True, dtype=d.dtype())),
    "mean": lambda d: d.tensor().mean(**d.maybe(dim=d.axis(), keepdim=True, dtype=d.dtype())),
    "cumsum": lambda d: d.tensor().abs().cumsum(d.axis(), **d.maybe(dtype=d.dtype())),
    "softmax": lambda d: d.tensor().softmax(d.axis(), **d.maybe(dtype=d.dtype())),
    "matmul": lambda d: d.tensor() @ d.of(d.rows().T, d.tensor()),
    "norm": lambda d: d.of(F.layer_norm, F.rms_norm)(d.rows().float(), [8], **d.maybe(weight=d.inputs[0][1], eps=0.1)),
}
LENGTHS = {
    "divisor": lambda x: x / len(x),
    "inverse": lambda x: x * (1 / x.shape[0]),
    "root": lambda x: x * len(x) ** -0.5,
    "shifted": lambda x: x + (len(x) - 1),
    "elements": lambda x: x / x.numel(),
    "compared": lambda x: x < len(x),
    "bound": lambda x: x.clamp(max=len(x)),
    "tensor": lambda x: x * torch.tensor(len(x)),
    "fill": lambda x: x + torch.full((8,), float(len(x))),
    "range": lambda x: x + torch.arange(1, len(x) + 1)[:, None],
    "zeros": lambda x: x + x.new_zeros(len(x), 8),
    "repeat": lambda x: x[:1].repeat(len(x), 1),
    "first half": lambda x: x[: len(x) // 2],
    "columns": lambda x: x[:, len(x) :],
    "halves": lambda x: x.chunk(2)[1],
    "loop": lambda x: sum(x),
    "square": lambda x: (x @ x.T)[None],
    "topk": lambda x: x.topk(len(x), 0).values,
}


def make_inputs():
    """One for each type. The floats are distinct quarters, which float16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    floats = [(torch.randperm(ROWS * 8, generator=generator).view(ROWS, 8) - 16) / 4 for _ in TYPES]
    return [(x if dtype.is_signed else x.relu()).to(dtype) for x, dtype in zip(floats, TYPES, strict=True)]


INPUTS = make_inputs()


def traced(function, target="cpu", rows=TOKENS):
    """What the graph of `function(inputs)` computes."""
    with torch.inference_mode(), Tracer(TARGETS[target], {}, {}) as tracer:
        result = function([tracer.input(f"x{index}", (rows, 8), dtype) for index, dtype in enumerate(TYPES)])
    graph = tracer.builder.cut({"y": tracer.name(result)})
    session = ort.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {port.name: INPUTS[int(port.name[1:])].numpy() for port in session.get_inputs()})
    return torch.from_numpy(found)


def assert_equal(found, expected, message=""):
    tolerance = 4e-3 if expected.dtype == torch.float16 else 1e-5 if expected.is_floating_point() else 0
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "msg": lambda text: f"{message}: {text}"}
    torch.testing.assert_close(found, expected, **options)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_gives_pytorchs_result_or_is_refused(name):
    lowered = 0
    for seed in range(DRAWS):

        def function(inputs, seed=seed):
            return OPERATORS[name](Draw(seed, inputs))

        try:
            with warnings.catch_warnings(action="ignore"):
                expected = function(INPUTS)
        except RuntimeError, TypeError, IndexError, ValueError:
            continue  # PyTorch has no result either
        try:
            found = traced(function, *[("cpu", TOKENS), ("dml", ROWS)][seed % 2])
        except DeltaportError:
            continue
        assert_equal(found, expected, f"seed {seed}")
        lowered += 1
    assert lowered


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:1].expand(len(x), -1),
        lambda x: torch.cat([x, x[0].expand_as(x)], 1),
        lambda x: x.int() < 2.5,
        lambda x: x.int().bool(),
        lambda x: x.sum(1, dtype=torch.float32),
        lambda x: x.long().cumsum(1, dtype=torch.float32) / 3,
        lambda x: (x > 0).sum(1) * 0.5,
        lambda x: x.int().clamp(0.5, 2.5),
        lambda x: (x / 0).clamp(min=1).cpu().to("cpu", torch.float16),
        lambda x: x.half() / 1e5 * 1e4,
        lambda x: x.view(len(x), 2, 4)[: len(x) - 1],
        lambda x: x * 2.0**24 + 1e9 - math.e,
    ],
)
def test_these_are_never_refused(function):
    assert_equal(traced(lambda inputs: function(inputs[0])), function(INPUTS[0]))


@pytest.mark.parametrize("name", LENGTHS)
def test_a_use_of_the_number_of_tokens_is_refused(name):
    with pytest.raises(DeltaportError, match=r"the model's \S.* needs the number of tokens"):
        traced(lambda inputs: LENGTHS[name](inputs[0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.bfloat16(), "computes in torch.bfloat16"),
        (lambda x: x * torch.ones(8, dtype=torch.float64), "computes in torch.float64"),
        (lambda x: x.exp().add_(1), "add_.* in place"),
        (lambda x: F.relu(x, inplace=True), "relu_.* in place"),
        (lambda x: torch.clamp(x, 0, out=x.exp()), "clamp.out.* in place"),
        (lambda x: x.exp().__setitem__((slice(None), 0), 1.0), "in place"),
        (lambda x: x.div(2, rounding_mode="floor"), "div.* for rounding_mode"),
        (lambda x: x.view(torch.int32), "view.dtype"),
        (lambda x: x + torch.randn(8), "randn.* random"),
        (lambda x: x if x.sum() > 0 else -x, "scalar.* no lowering"),
    ],
)
def test_a_refusal_names_its_cause(function, message):
    with pytest.raises(DeltaportError, match=message):
        traced(lambda inputs: function(inputs[0]))
