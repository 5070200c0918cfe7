"""Where conversations resume, and so which windows and states are worth keeping. Pure.

KV serves any prefix. A window serves only the positions just past it, and a state only its own. Marks are
at the ends of blocks, since a partial block can't be shared.
"""

from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.memory.blocks import Block, Worth
from nexamux.memory.cached import Cached, first_window_block
from nexamux.memory.prefixes import Prefix

# A template may end a prompt with a few tokens that it leaves out of history, such as the start of reasoning.
_PROMPT_SLACK = 8
SHORTEST_OPENING = 2 * KV_BLOCK_TOKENS


def block_start(position: int) -> int:
    return position - position % KV_BLOCK_TOKENS


def marks_for(sequence: Cached, prefix: Prefix) -> dict[int, bool]:
    """As `Cached.marks`. The end of the reply is kept too, wherever that turns out to be."""
    end = block_start(sequence.prompt_tokens - _PROMPT_SLACK)
    # If it began from what was about to be given up, its writer has moved on and this is someone else.
    behind = [prefix.state] if prefix.state else prefix.window_blocks
    marks = {end: False, block_start(prefix.tokens): any(block.worth is Worth.MINOR for block in behind)}
    if end <= prefix.tokens and prefix.tokens % KV_BLOCK_TOKENS:  # that state is used up
        marks.setdefault(block_start(sequence.prompt_tokens - 1), False)
    if SHORTEST_OPENING <= (opening := block_start(sequence.opening_tokens)) < end:
        marks[opening] = True
    if prefix.tokens + SHORTEST_OPENING <= prefix.matched < end:  # where it parts from an earlier one
        marks[prefix.matched] = True
    return marks


def marks_over(sequence: Cached, at: int) -> list[bool]:
    """Of the marks that need a window block, whether each is lasting."""
    return [
        lasting
        for mark, lasting in sequence.marks.items()
        if mark > 0 and first_window_block(mark, sequence.window) <= at <= mark // KV_BLOCK_TOKENS
    ]


def window_worth(sequence: Cached, block: Block, at: int) -> Worth | None:
    """Of a block along a sequence that is being released. None leaves it as it is."""
    # With one block more than it held, the next turn may begin from a full one.
    if block.lasting or marks_over(sequence, at) or at >= sequence.passed_windows - 1:
        return Worth.MAJOR
    return Worth.MINOR if block.worth is Worth.MAJOR and at * KV_BLOCK_TOKENS < sequence.resumed else None


def checkpoint_worth(sequence: Cached, state: Block, position: int, superseded: bool) -> Worth | None:
    """Likewise. Of those from before it began, all but the latest are `superseded`: that one stays, in case
    its prompt is edited."""
    at_end = position == sequence.computed or (state is sequence.rolling and not sequence.ends_cleanly)
    if at_end or state.lasting or position in sequence.marks:
        return Worth.MAJOR
    if superseded:
        return Worth.MINOR if state.worth is Worth.MAJOR else None
    return Worth.MAJOR if position <= sequence.resumed else None
