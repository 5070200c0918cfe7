"""Where a step's working memory lies."""

from dataclasses import dataclass
from mmap import PAGESIZE

from nexamux.backends.activations import cpu_decodes_prompts
from nexamux.backends.cpu.kernels import CData, ffi, lib, native_type
from nexamux.backends.ops import Attention, Buffer, Experts, Linear
from nexamux.backends.program import Program
from nexamux.sizes import round_up

# (tokens, outputs) of a step, largest first. Past 270 tokens, prefill gains nothing. Token counts
# are multiples of the kernels' tiles.
_STEP_SIZES = ((270, 32), (120, 16), (60, 8), (30, 8), (30, 4), (20, 2), (10, 1), (5, 1), (1, 1))
_PARTS_OF_BUDGET = 8
MOST_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class Scratch:
    """Offsets in bytes."""

    step_tokens: int
    step_outputs: int
    buffers: dict[Buffer, int]
    workspace: int
    size: int


def stride(buffer: Buffer) -> int:
    """In floats: an odd number of cache lines, so that the rows of a tile fall in different cache sets."""
    return (round_up(buffer.width, 16) // 16 | 1) * 16


def expert_shape(op: Experts) -> tuple[int, ...]:
    """An `nx_expert_shape`."""
    up, down = op.up.first, op.down.first
    types = native_type(up.type), native_type(down.type)
    return op.count, op.used, up.columns, up.rows, down.rows, *types, cpu_decodes_prompts(op)


def _step_sizes(program: Program) -> list[tuple[int, int]]:
    """An encoder takes each text whole, so its steps go up to its context."""
    usual, outputs = _STEP_SIZES[0]
    halvings = (program.encoder_context >> times for times in range(program.encoder_context.bit_length()))
    return [*((tokens, outputs) for tokens in halvings if tokens > usual), *_STEP_SIZES]


def plan_scratch(kernels: CData, program: Program, budget_bytes: int) -> Scratch:
    """The largest step that fits in the budget's share. Its size grows smoothly with the budget,
    so that more budget never leaves less room for KV."""
    allowed = min(budget_bytes // _PARTS_OF_BUDGET, MOST_BYTES)
    ops = program.ops
    shapes = {expert_shape(op) for op in ops if isinstance(op, Experts)}
    matrices = {
        (p.matrix.type, p.matrix.columns) for op in ops if isinstance(op, Linear) for p in op.projections
    }
    part_floats = max(
        (op.heads * (op.cache.head_size + 2) for op in ops if isinstance(op, Attention)), default=0
    )
    sizes = _step_sizes(program)
    for tokens, outputs in sizes:
        buffers, end = {}, 0
        for buffer in program.buffers:
            buffers[buffer] = end
            end += 4 * stride(buffer) * (outputs if buffer.per_output else tokens)
        # The workspace holds a matrix's quantized input, attention's partial results, or the experts' rows.
        partials = 4 * outputs * lib.NX_MOST_CONTEXT_PARTS * part_floats
        inputs = [
            lib.nx_input_bytes(kernels, native_type(t), width, tokens, outputs) for t, width in matrices
        ]
        experts = [
            lib.nx_experts_bytes(kernels, ffi.new("nx_expert_shape *", s), tokens, outputs) for s in shapes
        ]
        size = round_up(end + max([partials, *inputs, *experts]), PAGESIZE)
        if size <= allowed:
            break
    return Scratch(tokens, outputs, buffers, end, size if tokens == sizes[0][0] else max(size, allowed))
