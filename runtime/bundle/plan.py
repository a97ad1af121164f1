"""The one row of numbers by which a GPU decodes several tokens by itself. The graph `advance` reads and renews it."""

from runtime.bundle.ports import CANDIDATES

STEPS = 16
"""The most tokens that one plan lasts for."""


def plan_layout(vocabulary: int) -> dict[str, int]:
    """The row's fields, with their lengths."""
    return {
        "token": 1,  # to read next, or -1 to draw one from the candidates
        "digits": 4,  # of its slot and its position
        "temperature": 1,
        "top_k": 1,
        "top_p": 1,
        "min_p": 1,
        "presence_penalty": 1,
        "draws": STEPS + 1,  # a random number for each run, in order
        "present": 2048,  # tokens of the reply, latest first, and then -1
        "log": STEPS * 2 * min(CANDIDATES, vocabulary),  # the candidates of the last runs, latest first
    }
