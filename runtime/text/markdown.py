"""Markdown as models write it. HTML in it stays text, and a picture becomes a link, so nothing is ever loaded."""

import re

from markdown_it import MarkdownIt

PARSER = MarkdownIt("js-default", {"breaks": True}).disable("image")


def split_settled(text: str) -> tuple[str, str]:
    """The blocks of a growing text that no more of it can change, and the rest."""
    *lines, unfinished = re.split(r"(?<=\n)|(?<=\r)(?=[^\n])", text)
    starts = [token.map[0] for token in PARSER.parse("".join(lines)) if token.map and not token.level]
    last = max(starts, default=0)
    return "".join(lines[:last]), "".join([*lines[last:], unfinished])
