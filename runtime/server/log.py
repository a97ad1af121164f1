"""One line for each request. It holds counts and codes, and never what was asked or answered."""

import logging
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.reply import Reply
from runtime.server.errors import ApiError, shorten

logger = logging.getLogger(__name__)


@dataclass
class Entry:
    status: int | None = None
    complete: bool = False
    error: ApiError | None = None
    replies: list[Reply] = field(default_factory=list)

    @staticmethod
    def of(scope: Scope) -> Entry:
        return scope.setdefault("deltaport.log", Entry())

    def notes(self) -> list[str]:
        notes = []
        if self.replies:
            first, generated = self.replies[0], sum(len(reply.tokens) for reply in self.replies)
            notes += [f"prompt={first.prompt_tokens}", f"reused={first.reused}", f"generated={generated}"]
            notes += [f"first_token={first.first_token_seconds:.2f}s", f"tok/s={first.tokens_per_second:.1f}"]
        if self.error:
            notes.append(f"error={self.error.code or self.error.status}")
        elif not self.complete:
            notes.append("disconnected")
        elif self.replies:
            notes.append(f"finish={self.replies[-1].finish}")
        return notes


@dataclass(frozen=True)
class Log:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry, began = Entry.of(scope), monotonic()

        async def watch(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            entry.complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            target = shorten(f"{scope['method']} {quote(scope['path'])}", 80)
            logger.info(" ".join([target, str(entry.status or "-"), f"{monotonic() - began:.2f}s", *entry.notes()]))
