"""Progress bars."""

import io
import logging
import math
import sys
from collections.abc import Iterator, Mapping

from tqdm import tqdm

log = logging.getLogger(__name__)


def show_progress() -> None:
    """Sends the package's messages and bars to standard error. A reply may hold letters that a console lacks."""
    package = logging.getLogger("export")
    package.handlers = [logging.StreamHandler()]
    package.setLevel(logging.INFO)
    package.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def progress(work: Mapping[str, float], title: str, skip: int = 0) -> Iterator[str]:
    """Yields the steps after the first `skip`. If INFO is logged, a bar shows the time left, by each step's work."""
    shares = {step: math.ceil(10**6 * amount / sum(work.values())) for step, amount in work.items()}
    with tqdm(
        desc=title,
        total=sum(shares.values()),
        initial=sum(list(shares.values())[:skip]),
        bar_format="{desc} {percentage:3.0f}% |{bar:24}| {elapsed}, {remaining} left{postfix}",
        smoothing=0,
        miniters=1,
        disable=not log.isEnabledFor(logging.INFO),
    ) as bar:
        for step in list(shares)[skip:]:
            bar.set_postfix_str(step)
            yield step
            bar.update(shares[step])
        bar.set_postfix_str("")
