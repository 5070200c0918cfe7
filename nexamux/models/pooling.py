"""How an embedding model makes one vector of its tokens' rows."""

from enum import Enum

import numpy as np
from numpy.typing import NDArray

from nexamux.errors import ModelError
from nexamux.models.settings import Settings
from nexamux.weights.file import ModelFile

_RANK = 4


class Pooling(Enum):
    """Numbered as GGUF's `pooling_type` is."""

    MEAN = 1
    CLS = 2
    LAST = 3

    def of(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        if self is Pooling.MEAN:
            return np.asarray(rows.mean(axis=0, dtype=np.float64), np.float32)
        return np.array(rows[0 if self is Pooling.CLS else -1])


def read_pooling(file: ModelFile, settings: Settings, encoder: bool) -> Pooling | None:
    """None for a model that generates text."""
    key, number = settings.key("pooling_type"), settings.get("pooling_type", int, 0)
    if number == _RANK or {"cls.weight", "cls.output.weight"} & file.tensors.keys():
        raise ModelError("It is a reranker or a classifier, which is not supported.")
    if not number:
        if encoder:
            raise ModelError(f"It is an encoder with no {key}, so it can neither embed nor generate text.")
        return None
    if number not in [pooling.value for pooling in Pooling]:
        raise ModelError(f"{key} is {number}, which is not supported.")
    pooling = Pooling(number)
    if not encoder and pooling is not Pooling.LAST:
        raise ModelError(f"{key} asks for {pooling.name} pooling, but a causal model can only have LAST.")
    if not encoder and "tokenizer.ggml.add_eos_token" not in file.metadata:
        raise ModelError(
            "It pools its last token, but has no tokenizer.ggml.add_eos_token to say which that is; "
            "get a newer conversion."
        )
    return pooling
