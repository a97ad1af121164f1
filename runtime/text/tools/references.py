"""Follows a schema's `$ref`s. Compilers of schemas do so by recursion, and a long chain would overflow their stack."""

from functools import reduce
from typing import Any
from urllib.parse import unquote

import numpy as np

MAX_TARGETS = 1000


def find(document: object, pointer: str) -> Any:
    """What a pointer such as #/$defs/name leads to, or None."""

    def child(node: Any, step: str) -> object:
        return node[int(step)] if isinstance(node, list) else node[step.replace("~1", "/").replace("~0", "~")]

    start, *steps = unquote(pointer).split("/")
    try:
        return reduce(child, steps, document) if start == "#" else None
    except LookupError, TypeError, ValueError:
        return None


def check_depth(document: object, limit: int) -> None:
    """Raises ValueError if a walk that takes each `$ref` at most once could go more than `limit` levels deep."""
    places, levels, edges = {"#": 0}, [], []
    for source, pointer in enumerate(pointers := ["#"]):
        target = find(document, pointer)
        if isinstance(target, dict):
            target = {key: value for key, value in target.items() if key not in ("$defs", "definitions")}
        depth, found = _survey(document if target is None else target)
        pointers += [each for each in found if places.setdefault(each, len(places)) >= len(pointers)]
        if len(pointers) > MAX_TARGETS:
            raise ValueError(f"it has more than {MAX_TARGETS:,} different $refs")
        levels.append(depth)
        edges += [(source, places[each]) for each in found]

    reaches = np.eye(len(pointers), dtype=bool)
    for edge in edges:
        reaches[edge] = True
    for middle in range(len(pointers)):
        reaches[reaches[:, middle]] |= reaches[middle]
    heights = np.zeros(len(pointers), int)
    for place in np.argsort(reaches.sum(1)):  # A walk may go through a whole cycle, and then leaves it for good.
        cycle = reaches[place] & reaches[:, place]
        heights[place] = np.compress(cycle, levels).sum() + heights[reaches[place] & ~cycle].max(initial=0)
    if heights[0] > limit:
        raise ValueError(f"it is nested more than {limit:,} levels deep, counting through each $ref")


def _survey(value: object) -> tuple[int, dict[str, None]]:
    """The levels of JSON in a value, and its different `$ref`s."""
    depth, found, level = 0, dict[str, None](), [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        found |= {node["$ref"]: None for node in level if isinstance(node, dict) and isinstance(node.get("$ref"), str)}
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
        depth += 1
    return depth, found
