"""Times a GPU's calls, and finds how wide they may be."""

from time import perf_counter

from runtime.bundle.ports import VERIFY_WIDTH
from runtime.engine.runner import Runner
from runtime.engine.sequence import Sequence
from runtime.providers.errors import DeviceOverloaded, device_errors

LONGEST_CALL = 0.6
"""In seconds. Windows resets a GPU whose call takes 2, and attention slows calls down as the context fills."""
SHORT_PROMPT = 64
"""The one width for prompts that is used beside the widest. On DirectML each costs a compilation, and its memory."""


def measure(runner: Runner, sequence: Sequence) -> dict[int, float]:
    """The widths to use, with the seconds that a call of each takes.

    A call's time grows at most in proportion to its width. So each step goes to the widest that is sure to be short.
    A width that the memory has no room for ends the search.
    """
    widths = runner.program.widths
    widest = min((width for width in widths if width >= VERIFY_WIDTH), default=widths[-1])
    seconds = {width: time_call(runner, sequence, width) for width in widths if width <= widest}
    while safe := [width for width in widths if width > widest and seconds[widest] * width / widest <= LONGEST_CALL]:
        if widest > SHORT_PROMPT:
            sequence.unbind(widest)  # its scratch memory is better spent on the wider call
        try:
            with device_errors():
                wider = time_call(runner, sequence, safe[-1])
        except DeviceOverloaded:
            sequence.unbind(safe[-1])
            break
        seconds = {width: time for width, time in seconds.items() if width <= SHORT_PROMPT} | {safe[-1]: wider}
        widest = safe[-1]
    if widest > SHORT_PROMPT and SHORT_PROMPT in widths and SHORT_PROMPT not in seconds:
        seconds[SHORT_PROMPT] = time_call(runner, sequence, SHORT_PROMPT)
    return dict(sorted(seconds.items()))


def time_call(runner: Runner, sequence: Sequence, width: int) -> float:
    """The least of several runs. The first compiles and records, and a short call is cheap to repeat."""
    tokens, times = [index % runner.device.bundle.manifest.vocabulary for index in range(width)], list[float]()
    while len(times) < 2 or (len(times) < 12 and sum(times[1:]) < 0.2):
        runner.rewind(sequence, 0)
        began = perf_counter()
        runner.read(sequence, tokens).scores()
        times.append(perf_counter() - began)
    return min(times)
