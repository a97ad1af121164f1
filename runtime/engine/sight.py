"""The embeddings of the latest pictures, from a tower that is loaded and tested when the first one comes."""

import logging
from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np

from runtime.bundle import Program, Record
from runtime.bundle.vision import Tile, View
from runtime.engine.expected import TOLERANCE
from runtime.engine.scores import NotFinite
from runtime.engine.tower import Tower
from runtime.errors import DeltaportError
from runtime.providers.device import Device
from runtime.providers.errors import DeviceError, DeviceOverloaded, device_errors
from runtime.receipts import recall, remember

logger = logging.getLogger(__name__)

KEPT = 8
"""How many pictures' embeddings are kept, unless a prompt needs more."""


class SoundTower(Record):
    error: float


class Sight:
    def __init__(self, device: Device, program: Program) -> None:
        self._device, self._program = device, program
        self._embeddings: dict[bytes, np.ndarray] = {}

    def look(self, views: Collection[View], cancelled: Callable[[], bool] = bool) -> bool:
        """Makes the embeddings of `views` ready, unless it is `cancelled` first."""
        for view in views:
            known = self._embeddings.pop(view.identity, None)
            if (embeddings := self._tower.encode(view, cancelled) if known is None else known) is None:
                return False
            self._embeddings[view.identity] = embeddings
        if views:
            self._embeddings = dict(list(self._embeddings.items())[-max(KEPT, len(views)) :])
        return True

    def embedding(self, tile: Tile) -> np.ndarray:
        return self._embeddings[tile.view.identity][tile.index]

    @cached_property
    def _tower(self) -> Tower:
        return sound_tower(self._device, self._program)[0]


def sound_tower(device: Device, program: Program, trust: bool = True) -> tuple[Tower, float]:
    """That of the program, or else of the device's plainest, and its error. With `trust`, an old success counts."""
    plainest, fault = device.bundle.manifest.plainest(program.provider), ""
    for candidate in [program] if program is plainest else [program, plainest]:
        identity = [device.bundle.manifest.files, candidate.fingerprint, device.adapter.name, device.software]
        tower, known = Tower(device, candidate), recall(SoundTower, identity) if trust else None
        try:
            with device_errors():
                error = known.error if known else tower.error()
        except DeviceOverloaded:
            raise  # plainer graphs need no less
        except (NotFinite, DeviceError) as failure:
            fault = f"fails on {device.adapter.name}: {failure}"
            continue
        if error <= TOLERANCE:
            if not known:
                remember(SoundTower(error=error), identity)
            if fault:
                logger.warning(f"Using plainer, slower graphs for pictures, because the vision tower {fault}.")
            return tower, error
        fault = f"computes wrong embeddings on {device.adapter.name}"
    raise DeltaportError(f"the vision tower {fault}. Try another --provider")
