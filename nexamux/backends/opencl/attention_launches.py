"""An Attention op as launches. The struct here mirrors that in heads.cl."""

import struct
from collections.abc import Iterator

import pyopencl as cl

from nexamux.backends.opencl.binder import NORM, Binder, Counts, Grid, Launch
from nexamux.backends.opencl.geometry import GENERATED_TILE, PROMPT_TILE, most_parts
from nexamux.backends.ops import Attention
from nexamux.backends.program import KV_BLOCK_TOKENS, Store
from nexamux.sizes import divide_up, round_up

_ATTENTION = struct.Struct(f"<5Q{NORM.size}s{NORM.size}sQ10I")
_ITEMS_A_QUAD = 16  # gives each work-item of `attend_prompt` one task a phase, with heads of 128


def attention_launches(binder: Binder, op: Attention) -> Iterator[Launch]:
    kernels, plan, program = binder.kernels, binder.plan, binder.plan.program
    head_size, kv_heads, parts = op.cache.head_size, op.cache.heads, most_parts(op.q.width)
    part = program.part_bytes(op.cache)
    sharing = op.q.width // head_size // kv_heads

    def launch(name: str, size: int, grid: Grid, quads: int = 0, quad_bytes: int = 0) -> Launch:
        packed = _ATTENTION.pack(
            *(binder.offset(buffer) for buffer in (op.q, op.k, op.v, op.out)),
            plan.scratch.parts,
            binder.norm(op.q_norm),
            binder.norm(op.k_norm),
            plan.block_pages(Store.KV) * plan.budget.page_bytes,
            *(program.offsets[op.cache] // part, plan.block_bytes[Store.KV] // part, kv_heads, head_size),
            *(sharing, len(op.rope.frequencies), op.rope.interleaved, parts, quads),
            not program.encoder_context,
        )
        room = [cl.LocalMemory(quads * quad_bytes)] if quads else []
        kernel = kernels.attention(program.kv_type, name in ("attend_generated", "combine"), name, size)
        return binder.bind(kernel, size, grid, packed, *room)

    size = kernels.sizes.attend_generated
    quad_bytes = _quad_bytes(head_size, GENERATED_TILE) + 16 * head_size * GENERATED_TILE // KV_BLOCK_TOKENS
    quads = min(divide_up(sharing, 4), kernels.local_bytes // quad_bytes)
    yield launch(
        "attend_generated",
        size,
        lambda counts: (kv_heads * min(counts.generated_tiles, parts), counts.generated_runs),
        quads,
        quad_bytes,
    )
    combining = divide_up(op.q.width // 4, size)
    yield launch("combine", size, lambda c: (combining, c.generated if c.generated_tiles > 1 else 0))

    size, quad_bytes = kernels.sizes.attend_prompt, _quad_bytes(head_size, PROMPT_TILE)
    storing = divide_up(kv_heads * head_size // 2, size)
    yield launch("store_kv", size, lambda counts: (storing, counts.prompt))
    prompt_quads = max(min(size // _ITEMS_A_QUAD, kernels.local_bytes // quad_bytes) // 2 * 2, 2)

    def prompt_grid(counts: Counts) -> tuple[int, int]:
        return kv_heads * divide_up(counts.longest_prompt_run * sharing, 4 * prompt_quads), counts.prompt_runs

    yield launch("attend_prompt", size, prompt_grid, prompt_quads, quad_bytes)


def _quad_bytes(head_size: int, tile: int) -> int:
    """As `quad_at` lays it out, without `mixed`."""
    return 16 * (4 + tile // 4 + tile + round_up(head_size, 64))
