"""One text on its way to a vector."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nexamux.engine.generation import Generation
from nexamux.engine.model import Model
from nexamux.engine.request import Event, Request
from nexamux.errors import ModelError

Vector = NDArray[np.float32]


class Embedder(Generation):
    """A request that only reads its prompt. It has its `vector` by the time it emits `Finished`."""

    vector: Vector

    def __init__(self, model: Model, tokens: Sequence[int], emit: Callable[[Event], None]) -> None:
        super().__init__(model, Request(tokens, max_tokens=0), emit, speculate=False)
        # An encoder's KV depends on the whole text, and any model's documents would push conversations out.
        self.keeps_kv = False
        self.candidates, self.chooser = 0, None

    def advance(self, count: int, rows: NDArray[np.float32]) -> None:
        self.computed += count
        if not self.prompt_left:
            assert self.served.pooling
            self.vector = self.served.pooling.of(rows)
            if not np.isfinite(self.vector).all():
                raise ModelError(f"{self.served.name} gave values that are not finite; it may be damaged.")
            self._finish("stop")
