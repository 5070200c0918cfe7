"""Carries a scheduler's plan out on the devices."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Step
from nexamux.engine.runs import prepare
from nexamux.engine.scheduler import Plan, Progress, S
from nexamux.memory.kv import KVStore

Floats = NDArray[np.float32]


def admit(kv: KVStore, sequence: Progress) -> None:
    """For the selected model. The last position is always computed, since its logits are wanted."""
    kv.admit(sequence.model, sequence, sequence.first_output)


def run_step(kv: KVStore, plan: Plan[S], embed: Callable[[Sequence[int]], Floats]) -> list[Floats]:
    """For the selected model. Returns the logits of each piece of work, or an encoder's hidden rows."""
    model = plan.work[0].sequence.model
    tokens = []
    for work in plan.work:
        sequence, start = work.sequence, work.sequence.position
        known = sequence.tokens[start : start + work.count]
        tokens += known + sequence.guesses[: work.count - len(known)]
    values = embed(tokens)  # the hidden state from range to range, and at last the logits
    try:
        for part, runs in zip(model.parts, prepare(kv, plan.work), strict=True):
            with part.pager:
                values = part.pager.run(Step(runs, values))
    except Exception:
        for work in plan.work:
            kv.abandon(work.sequence)
        raise
    rows = []
    for work in plan.work:
        count = work.count if model.program.encoder_context else work.outputs
        rows.append(values[:count])
        values = values[count:]
    return rows
