"""Which model answers a request: the only one, or one from a shelf, which is loaded when it is asked for."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock, Timer

from runtime.bundle import MANIFEST, Bundle
from runtime.bundle.folder import read_manifest
from runtime.bundle.integrity import Stamp, stamp
from runtime.engine.memory import longest_context
from runtime.errors import DeltaportError
from runtime.model import Model
from runtime.server.errors import ApiError, shorten
from runtime.text.prompt import Tokenizer

logger = logging.getLogger(__name__)

IDLE_SECONDS = 300


class Models(ABC):
    @abstractmethod
    def contexts(self) -> dict[str, int]:
        """Each model's name, with the most tokens that it may take."""

    @abstractmethod
    def name_for(self, requested: str) -> str: ...

    @abstractmethod
    def tokenizer(self, name: str) -> Tokenizer: ...

    @abstractmethod
    def use(self, name: str) -> AbstractContextManager[Model]:
        """For one request at a time."""

    @abstractmethod
    def places(self) -> dict[str, str]:
        """Where each loaded model runs."""


@dataclass(frozen=True)
class Only(Models):
    """Any name means it."""

    model: Model

    def contexts(self) -> dict[str, int]:
        return {self.model.name: self.model.context}

    def name_for(self, requested: str) -> str:
        return self.model.name

    def tokenizer(self, name: str) -> Tokenizer:
        return self.model.tokenizer

    def use(self, name: str) -> AbstractContextManager[Model]:
        return nullcontext(self.model)

    def places(self) -> dict[str, str]:
        return {self.model.name: self.model.place}


@dataclass(frozen=True)
class _Loaded:
    name: str
    version: Stamp
    model: Model
    place: str
    context: int


class Shelf(Models):
    """A request's name is only ever looked up among `folders()`. One model is in memory at a time."""

    def __init__(
        self,
        folders: Callable[[], Mapping[str, Path]],
        load: Callable[[Path], Model],
        idle_seconds: float,
        context: int | None,
        image_tokens: int,
    ) -> None:
        self._folders, self._load, self._idle_seconds, self._context = folders, load, idle_seconds, context
        self._open = lru_cache(1)(lambda folder, version: Tokenizer.open(Bundle.open(folder), image_tokens))
        self._loaded: _Loaded | None = None
        self._in_use = Lock()
        self._timer: Timer | None = None

    def contexts(self) -> dict[str, int]:
        contexts = {}
        for name, folder in self._folders().items():
            with suppress(DeltaportError):  # a request for it learns why
                contexts[name] = self._context or longest_context(read_manifest(folder))
        loaded = self._loaded
        return contexts | ({loaded.name: loaded.context} if loaded and loaded.name in contexts else {})

    def name_for(self, requested: str) -> str:
        self._find(requested)
        return requested

    def tokenizer(self, name: str) -> Tokenizer:
        return self._open(*self._find(name))

    @contextmanager
    def use(self, name: str) -> Iterator[Model]:
        folder, version = self._find(name)
        with self._in_use:
            if self._timer:
                self._timer.cancel()
            try:
                if not (loaded := self._loaded) or (loaded.name, loaded.version) != (name, version):
                    self._unload()
                    loaded = self._loaded = self._loading(name, folder, version)
                yield loaded.model
            finally:
                self._timer = timer = Timer(self._idle_seconds, lambda: self._expire(timer))
                timer.daemon = True
                timer.start()

    def places(self) -> dict[str, str]:
        return {loaded.name: loaded.place} if (loaded := self._loaded) else {}

    def _find(self, name: str) -> tuple[Path, Stamp]:
        """The stamp changes when the model is built again."""
        if (folder := self._folders().get(name)) is None:
            raise not_found(name)
        return folder, stamp((folder / MANIFEST).stat())

    def _loading(self, name: str, folder: Path, version: Stamp) -> _Loaded:
        try:
            model = self._load(folder)
        except DeltaportError as error:
            raise ApiError(500, f"cannot load {name}: {error}") from None
        logger.info(f"Loaded {name} on {model.place}")
        return _Loaded(name, version, model, model.place, model.context)

    def _expire(self, timer: Timer) -> None:
        with self._in_use:
            if timer is self._timer:
                self._unload()

    def _unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded.model.close()
            logger.info(f"Unloaded {loaded.name}")


def not_found(name: str) -> ApiError:
    message = f"this server has no model named {shorten(name, 200)!r}. GET /v1/models lists them"
    return ApiError(404, message, "model_not_found", "model")
