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

    def read(self, inputs: np.ndarray) -> np.ndarray:
        """The logits (tokens, vocabulary) for the next token ids, or for their embeddings if the graph takes those."""
        self._length += len(inputs)
        given = {
            ports.IDS if inputs.ndim == 1 else ports.EMBEDDINGS: inputs[None],
            ports.MASK: np.ones((1, self._length), np.int64),
        }
        feed = {port.name: (given | self._pasts)[port.name] for port in self._session.get_inputs()}
        logits, *presents = self._session.run([ports.LOGITS, *map(ports.present, self._pasts)], feed)
        self._pasts = dict(zip(self._pasts, presents, strict=True))
        return logits[0]
