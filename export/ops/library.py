"""Registers functions as `torch.ops.deltaport.*`."""

from collections.abc import Callable
from typing import cast

import torch

_library = torch.library.Library("deltaport", "DEF")


def custom_op[F: Callable[..., object]](body: F) -> F:
    """Makes `body` the definition of a custom operator.

    As a composite it is differentiable, and a tracer sees it whole and may either lower it or step into it.
    """
    _library.define(body.__name__ + torch.library.infer_schema(body, mutates_args=()))
    _library.impl(body.__name__, body, "CompositeImplicitAutograd")
    return cast(F, getattr(torch.ops.deltaport, body.__name__).default)
