"""Lowerings of routed experts. DirectML cannot branch, so it gathers weights. The CPU branches to each expert."""

import torch
import torch.nn.functional as F
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper
from torch import Tensor

from export.graphs.builder import Subgraph
from export.graphs.matrices import packed_product
from export.graphs.tracer import TOKENS, Packed, Spec, Tracer
from export.layers import Experts

SLAB_WEIGHTS = 2**27
"""DirectML copies and unpacks the experts that it multiplies together, so it takes this many weights at a time."""


def route(t: Tracer, experts: Experts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    return (_gathered if t.target.static else _looped)(t, experts, x, chosen, shares)


# DirectML


def _gathered(t: Tracer, experts: Experts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Joins the chosen experts, or all if those are fewer, into one wide MLP. Shares of 0 mute the wrong ones."""
    tokens, active = chosen.shape
    if tokens * active >= experts.count:
        ids = torch.arange(experts.count, dtype=torch.int32)
        shares = torch.zeros(tokens, experts.count).scatter(1, chosen, shares)
    else:
        ids = chosen.int().flatten()
        shares = shares if tokens == 1 else (torch.eye(tokens)[..., None] * shares[:, None]).flatten(1)
    slab = max(1, SLAB_WEIGHTS * experts.count // experts.up.weight.numel())
    total = None
    for some, their_shares in zip(ids.split(slab), shares.split(slab, 1), strict=True):
        if total is not None or not some.is_meta:  # a false dependency, or DirectML would hold every copy at once
            some = torch.where(torch.tensor(True), some, (x if total is None else total)[:1, :1].int().flatten())
        inner = experts.activation(_up(t, experts, x, some).view(tokens, len(some), -1))
        output = _down(t, experts, inner * their_shares[..., None].to(inner.dtype), some).float()
        total = output if total is None else total + output
    assert total is not None
    return total


def _up(t: Tracer, experts: Experts, x: Tensor, ids: Tensor) -> Tensor:
    def take(stack: Tensor) -> Tensor:
        return stack.view(experts.count, -1).index_select(0, ids).view(-1, *stack.shape[1:])

    packed = t.packed(experts.up.weight)
    return packed_product(t, x, packed.map(take)) if packed else F.linear(x, take(experts.up.weight))


def _down(t: Tracer, experts: Experts, inner: Tensor, ids: Tensor) -> Tensor:
    """Puts the experts' matrices side by side, so that one product of `inner` (tokens, ids, size) sums over them."""
    hidden = experts.up.in_features
    rows = (torch.arange(hidden, dtype=torch.int32)[:, None] + ids * hidden).flatten()

    def join(taken: Tensor) -> Tensor:
        return taken.view(hidden, -1, *taken.shape[2:])

    if not (packed := t.packed(experts.down.weight)):
        return F.linear(inner.flatten(1), join(experts.down.weight.index_select(0, rows)))
    packed = packed.map(lambda stack: stack.index_select(0, rows))
    if packed.zeros is not None and packed.scales.shape[1] % 2:  # a byte holds the zero points of two blocks
        packed = Packed(packed.layout, F.pad(packed.codes, (0, 0, 0, 1)), F.pad(packed.scales, (0, 1)), packed.zeros)
    inner = F.pad(inner, (0, packed.scales.shape[1] * packed.layout.block - inner.shape[2]))
    return packed_product(t, inner.flatten(1), packed.map(join))


# The CPU


def _looped(t: Tracer, experts: Experts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Sorts the tokens by expert, and runs each expert that has any once.

    The CPU's fast kernel takes only constant weights, which it repacks at load. On gathered ones it is 50 times slower.
    """
    active, hidden = chosen.shape[1], x.shape[1]
    flat = chosen.flatten()
    integers, size = Spec((TOKENS,), torch.int64), t.emit("Shape", flat, like=Spec((1,), torch.int64))

    def argsort(keys: Tensor) -> Tensor:
        return t.emit("TopK", keys, size, like=[keys, keys], largest=0)[1]

    order = argsort(flat)
    ids, _, _, counts = t.emit("Unique", flat, like=[integers] * 4)
    ends = counts.cumsum(0)[:, None]
    tokens = t.emit("Div", order, active, like=order)
    reads = [t.name(each) for each in (x, ids, ends - counts[:, None], ends, tokens)]
    body = Subgraph(_loop_body(_switch(_leaves(t, experts)), *reads), reads)
    # `like` cannot describe a sequence, but ONNX Runtime infers the types of a CPU graph anew.
    nothing, trips = t.emit("SequenceEmpty", like=x), t.emit("Size", ids, like=Spec((), torch.int64))
    pieces = t.emit("Loop", trips, None, nothing, like=x, body=body)
    outputs = t.emit("ConcatFromSequence", pieces, like=Spec((len(flat), hidden), x.dtype), axis=0)
    return (shares[:, None] @ outputs.index_select(0, argsort(order)).view(-1, active, hidden)).flatten(1)


def _loop_body(switch: GraphProto, x: str, ids: str, starts: str, ends: str, tokens: str) -> GraphProto:
    """Appends the outputs of one expert for its tokens to a sequence."""
    nodes = [
        helper.make_node("Gather", [ids, "trip"], ["id"]),
        helper.make_node("Gather", [starts, "trip"], ["start"]),
        helper.make_node("Gather", [ends, "trip"], ["end"]),
        helper.make_node("Slice", [tokens, "start", "end"], ["rows"]),
        helper.make_node("Gather", [x, "rows"], ["expert.x"]),
        *switch.node,
        helper.make_node("SequenceInsert", ["pieces", switch.output[0].name], ["more_pieces"]),
        helper.make_node("Identity", ["going"], ["still_going"]),
    ]
    trip, going, still_going = (
        helper.make_tensor_value_info(name, TensorProto.INT64 if name == "trip" else TensorProto.BOOL, ())
        for name in ("trip", "going", "still_going")
    )
    pieces, more = (
        helper.make_tensor_sequence_value_info(n, TensorProto.FLOAT, None) for n in ("pieces", "more_pieces")
    )
    return helper.make_graph(nodes, "experts", [trip, going, pieces], [still_going, more], switch.initializer)


def _switch(leaves: list[GraphProto], first: int = 0) -> GraphProto:
    """A binary tree of `If` nodes, which runs the leaf whose number is `id`."""
    if len(leaves) == 1:
        return leaves[0]
    half, name = len(leaves) // 2, f"switch.{len(leaves)}"
    branches = {"then_branch": _switch(leaves[:half], first), "else_branch": _switch(leaves[half:], first + half)}
    nodes: list[NodeProto] = [
        helper.make_node("Less", ["id", f"{name}.middle"], [f"{name}.below"]),
        helper.make_node("If", [f"{name}.below"], [name], **branches),
    ]
    middle = numpy_helper.from_array(torch.tensor(first + half).numpy(), f"{name}.middle")
    return helper.make_graph(nodes, name, [], [ValueInfoProto(name=name)], [middle])


def _leaves(t: Tracer, experts: Experts) -> list[GraphProto]:
    """A graph from `expert.x` to `expert.y` for each expert. They differ only in where their weights lie."""
    stacks = experts.up.weight, experts.down.weight
    names = [t.name(p.codes).removesuffix(".codes") if (p := t.packed(stack)) else t.name(stack) for stack in stacks]
    firsts = {
        name: stored.model_copy(update={"shape": (stored.shape[0] // experts.count, *stored.shape[1:])})
        for name, stored in t.tensors.items()
        if name.startswith(tuple(names))
    }
    with Tracer(t.target, firsts, t.matrices) as tracer:
        up, down = (
            tracer.bind(torch.empty(len(stack) // experts.count, stack.shape[1], device="meta"), name)
            for stack, name in zip(stacks, names, strict=True)
        )
        y = F.linear(experts.activation(F.linear(tracer.input("x", (TOKENS, up.shape[1])), up)), down)
    first = compose.add_prefix_graph(tracer.builder.cut({"y": tracer.name(y)}).graph, "expert.")
    del first.input[:], first.value_info[:]
    first.output[0].ClearField("type")

    leaves = [GraphProto() for _ in range(experts.count)]
    for index, leaf in enumerate(leaves):
        leaf.CopyFrom(first)
        for tensor in leaf.initializer:
            if stored := firsts.get(tensor.name.removeprefix("expert.")):
                offset = next(entry for entry in tensor.external_data if entry.key == "offset")
                offset.value = str(stored.offset + index * stored.nbytes)
    return leaves
