"""How the kernels cut up their work. It is the same on every device, since it fixes the order of sums."""

from nexamux.backends.opencl.tiles import TILE_ROWS, blocks_of
from nexamux.backends.ops import Attention, Linear, Projection, Source
from nexamux.sizes import divide_up
from nexamux.weights.tensor import TensorType

LANES = 16  # sums that `decode` keeps for a row
MOST_BATCH = 8  # tokens that share each load of `decode`
PANEL_ROWS = 4 * TILE_ROWS  # for a work-group of `prefill`
ITEM_TOKENS = 4  # for a work-item of `prefill`
GENERATED_TILE = 128  # positions that attention takes at a time
PROMPT_TILE = 64
MOST_SPREAD_HEAD = 256  # a larger head's work-group has no room to take a tile's KV blocks side by side
NO_WINDOW = 2**31 - 1
STATE_LANES = 8  # work-items for each row of a DeltaNet's state
CONVOLVED_TOKENS = 8  # for a work-item of `convolve`; at least a convolution's taps
SEGMENT_COLUMNS = 1024  # that a work-group rotates, unless a block is larger
PLACE_BITS = 12  # a segment of logits has 2 ** PLACE_BITS
MOST_TOKENS = 512  # of a step, unless it is an encoder's
MOST_OUTPUTS = 64
MOST_EXPERTS = 512  # of a layer
MOST_USED = 16  # of those, by a token

SUMMARY_BYTES = 8  # Summary, in source.cl

_MOST_NARROW_ROWS = 512

CONSTANTS = {
    "LANES": LANES,
    "MOST_BATCH": MOST_BATCH,
    "PANEL_ROWS": PANEL_ROWS,
    "ITEM_TOKENS": ITEM_TOKENS,
    "GENERATED_TILE": GENERATED_TILE,
    "PROMPT_TILE": PROMPT_TILE,
    "MOST_SPREAD_HEAD": MOST_SPREAD_HEAD,
    "NO_WINDOW": NO_WINDOW,
    "STATE_LANES": STATE_LANES,
    "CONVOLVED_TOKENS": CONVOLVED_TOKENS,
    "PLACE_BITS": PLACE_BITS,
    "MOST_TOKENS": MOST_TOKENS,
    "MOST_OUTPUTS": MOST_OUTPUTS,
    "MOST_EXPERTS": MOST_EXPERTS,
    "MOST_USED": MOST_USED,
}


def chunk_columns(kind: TensorType) -> int:
    """What `decode` stages at a time: a kilobyte or more of each row, and little enough that a full batch
    fits in the 48 KiB of local memory that NVIDIA allows."""
    blocks = blocks_of(kind)
    if not blocks.quantized:
        return 1024
    return 4096 if blocks.group_columns == 64 else 2048


def input_bytes(kind: TensorType, columns: int) -> int:
    """Of a token's activations as a matrix meets them, without their summaries."""
    return columns if blocks_of(kind).quantized else 4 * columns


def most_parts(op: Attention) -> int:
    """That a generated token's context is cut into. Each takes scratch, which a narrow model can't spare."""
    tiles = divide_up((op.cache.window or NO_WINDOW) - 1, GENERATED_TILE) + 1
    return min(max(min(op.out.width // 64, tiles), 2), 32)


def is_ragged(source: Source) -> bool:
    """As Source has it, in common.cl."""
    unaligned = any(buffer.first_column % 4 or buffer.whole.width % 4 for buffer in source.buffers())
    return unaligned or source.value.width % 16 > 0


def narrow_projections(op: Linear) -> list[Projection]:
    """Its float matrices, if they are like a router or a delta net's gates: few rows, and long ones."""
    source = op.source
    floats = [p for p in op.projections if not blocks_of(p.matrix.type).quantized]
    kinds = {p.matrix.type for p in floats}
    if not (len(floats) <= 2 and len(kinds) == 1 and source.norm and not source.gate) or is_ragged(source):
        return []
    plain = all(p == Projection(p.matrix, p.out.whole) and p.out.width == p.matrix.rows for p in floats)
    few = sum(p.matrix.rows for p in floats) <= _MOST_NARROW_ROWS
    return floats if plain and few and source.value.width > chunk_columns(*kinds) else []
