"""Runs a decoder graph in a plain session, for the build to check it."""

from typing import Any

import numpy as np
import onnxruntime as ort

from export.genai import ports


class Reader:
    """One sequence, from its start."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session, self._length = session, 0
        self._pasts: dict[str, Any] = {
            port.name: np.zeros([size if isinstance(size, int) else 0 for size in port.shape], np.float32)
            for port in session.get_inputs()
            if port.name != ports.present(port.name)
        }

    def feed(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """The graph's inputs for the next token ids, or for their embeddings if it takes those."""
        given = {
            ports.IDS if inputs.ndim == 1 else ports.EMBEDDINGS: inputs[None],
            ports.MASK: np.ones((1, self._length + len(inputs)), np.int64),
        }
        return {port.name: (given | self._pasts)[port.name] for port in self._session.get_inputs()}

    def read(self, inputs: np.ndarray) -> np.ndarray:
        """Continues the sequence, and returns the logits (tokens, vocabulary)."""
        logits, *presents = self._session.run([ports.LOGITS, *map(ports.present, self._pasts)], self.feed(inputs))
        self._length += len(inputs)
        self._pasts = dict(zip(self._pasts, presents, strict=True))
        return logits[0]
