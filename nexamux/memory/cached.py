"""What one sequence holds of each store."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.memory.blocks import Block, Origin, Worth
from nexamux.memory.fit import blocks_for, most_window_blocks


def first_window_block(position: int, window: int) -> int:
    """That the token at `position` sees."""
    return max(0, position - window + 1) // KV_BLOCK_TOKENS if window else 0


def window_span(position: int, window: int, tokens: int) -> range:
    """The window blocks that a sequence of `tokens` holds when it has come to `position`."""
    first = first_window_block(position, window)
    return range(first, min(blocks_for(tokens), first + most_window_blocks(window)))


class Write(NamedTuple):
    """A run that has been prepared, and whose result has not been taken in."""

    start: int
    stop: int
    state: Block | None = None  # that it writes
    checkpoint: Worth | None = None  # what that is worth afterwards, if it is to be kept


@dataclass(eq=False)
class Cached:
    """It has `kv_blocks` for all its tokens, even if they have no bytes, unless it is queued or paused."""

    tokens: list[int]
    prompt_tokens: int
    computed: int = 0  # positions whose KV is stored
    kv_blocks: list[Block] = field(default_factory=list)
    kv_handles: list[list[int]] = field(default_factory=list)  # of those, for each range
    keeps_kv: bool = True  # else its blocks are never shared, and are freed when it lets them go
    writes: list[Write] = field(default_factory=list)  # oldest first
    origin: Origin | None = None  # known once it has been admitted
    resumed: int = 0  # where it began then

    # The rest is for models with windows or a state.
    opening_tokens: int = 0  # what other conversations are likely to start with too
    marks: dict[int, bool] = field(default_factory=dict)  # where later ones may resume, and if `lasting`
    ends_cleanly: bool = False  # else its last tokens may not be sent back

    window: int = 0  # as `Footprint.window`
    passed_windows: int = 0  # the blocks before those that it holds
    window_blocks: deque[Block] = field(default_factory=deque)
    window_handles: list[list[int]] = field(default_factory=list)  # empty if it has no windows

    state: Block | None = None  # after `computed` tokens
    spoilt: bool = False  # `state` has moved on from there
    checkpointed: int = 0  # the latest position that it could go back to
    rolling: Block | None = None  # the checkpoint that follows its reply

    @property
    def position(self) -> int:
        """Where its next run starts."""
        return self.writes[-1].stop if self.writes else self.computed

    @property
    def ahead(self) -> int:
        """Tokens in steps that are under way."""
        return self.position - self.computed

    @property
    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens)) - len(self.kv_blocks)

    @property
    def window_stop(self) -> int:
        """The number of the first window block that it has never had."""
        return self.passed_windows + len(self.window_blocks)

    @property
    def missing_windows(self) -> int:
        if not self.window_handles:
            return 0
        return max(0, window_span(self.computed, self.window, len(self.tokens)).stop - self.window_stop)
