"""Lowerings of PyTorch's own operators. Those not listed are traced through their decomposition.

A lowering that lacks a parameter for an argument, or that returns NotImplemented, leaves the call to it as well.
"""

from export.graphs.aten import dtypes, elementwise, indexing, reductions, shapes  # noqa: F401 - they register these
