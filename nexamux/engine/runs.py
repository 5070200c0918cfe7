"""Turns a step's work into what its devices are told."""

from collections.abc import Sequence

from nexamux.backends.device import Run
from nexamux.engine.scheduler import S, Work
from nexamux.memory.blocks import Block
from nexamux.memory.cached import Write
from nexamux.memory.kv import KVStore


def prepare(kv: KVStore, works: Sequence[Work[S]]) -> list[list[Run]]:
    """Takes the blocks for a step of the selected model, and returns its runs for each range of layers.

    Afterwards each sequence is given to `kv.share` when it has taken its result in, or to `kv.abandon` if
    this or the step fails.
    """
    model = works[0].sequence.model
    runs: list[list[Run]] = [[] for _ in model.parts]
    for work in works:
        sequence = work.sequence
        start = sequence.position
        stop = start + work.count
        if sequence.missing_blocks or sequence.window_handles:
            kv.grow(model, sequence, stop)
        source = written = None
        if sequence.state:
            source, written = kv.write_state(sequence, stop, work.keeps_state, work.checkpoint)
        else:
            sequence.writes.append(Write(start, stop))
        for at, own in enumerate(runs):
            own.append(
                Run(
                    start,
                    work.count,
                    sequence.kv_handles[at],
                    work.generated,
                    work.outputs if own is runs[-1] else 0,
                    sequence.candidates,
                    sequence.window_handles[at] if sequence.window_handles else (),
                    _handle(source, at) if source else 0,
                    _handle(written, at) if written else 0,
                    sequence.chooser if own is runs[-1] else None,
                )
            )
    return runs


def _handle(block: Block, at: int) -> int:
    return next((piece.handle for piece in block.pieces if piece.at == at), 0)
