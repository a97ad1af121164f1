"""Places in a prompt that every later prompt of the same chat finds again, from the text before them alone."""

import re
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

    def answers(self, text: str) -> list[int]:
        """Where each of the assistant's turns starts, or just before."""
        found = re.finditer(re.escape(self.to_answer), text) if self.to_answer.strip() else ()
        return [match.end() - self.ends_prompts for match in found]

    def questions(self, text: str) -> Iterator[int]:
        """Where a question follows a long document."""
        start = 0
        for answer in self.answers(text):
            end = answer + self.ends_prompts - len(self.to_answer)
            message = text[start:end].rpartition(self.to_question or self.to_answer)[2]
            if paragraph := last_paragraph(message):
                yield end - len(message) + paragraph
            start = answer


def last_paragraph(text: str) -> int:
    """Where the question after a long document starts, or 0."""
    for separator in ("\n\n", "\n"):
        if (found := text.rstrip().rfind(separator)) >= LONG_MESSAGE:
            return found + len(separator)
    return 0
