"""Places in a prompt that every later prompt of the same chat finds again, from the text before them alone."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

LONG_MESSAGE = 1000
"""A message of this many characters may be a document with a question at its end."""


@dataclass(frozen=True)
class Seams:
    """What a template writes between the messages of a chat."""

    to_answer: str = ""
    to_question: str = ""
    ends_prompts: bool = False
    """Whether nothing follows `to_answer` in a prompt. Its last token must then be read again for a retry."""
    after_result: str = ""
    """What leads from a tool's result to the answer, if `to_answer` does not."""

    def answers(self, text: str) -> list[int]:
        """Where each of the assistant's turns starts, or just before."""
        after_results = (end - 1 for end in _ends(self.after_result, text))  # It may end the prompt.
        return sorted([*(end - self.ends_prompts for end in _ends(self.to_answer, text)), *after_results])

    def questions(self, text: str) -> Iterator[int]:
        """Where a question follows a long document."""
        start = 0
        for answer in _ends(self.to_answer, text):
            end = answer - len(self.to_answer)
            message = text[start:end].rpartition(self.to_question or self.to_answer)[2]
            if paragraph := last_paragraph(message):
                yield end - len(message) + paragraph
            start = answer


def _ends(seam: str, text: str) -> list[int]:
    return [match.end() for match in re.finditer(re.escape(seam), text)] if seam.strip() else []


def common_start(first: str, second: str) -> int:
    """The length of the start that two texts share."""
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))


def last_paragraph(text: str) -> int:
    """Where the question after a long document starts, or 0."""
    for separator in ("\n\n", "\n"):
        if (found := text.rstrip().rfind(separator)) >= LONG_MESSAGE:
            return found + len(separator)
    return 0
