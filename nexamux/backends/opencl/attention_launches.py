"""An Attention op as launches. The structs here mirror those in kv.cl and heads.cl."""

import struct
from collections.abc import Iterator

import pyopencl as cl

from nexamux.backends.opencl.binder import NORM, Binder, Counts, Grid, Launch
from nexamux.backends.opencl.geometry import (
    GENERATED_TILE,
    MOST_SPREAD_HEAD,
    NO_WINDOW,
    PROMPT_TILE,
    most_parts,
)
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.ops import Attention, Cache
from nexamux.backends.program import KV_BLOCK_TOKENS, store_of
from nexamux.sizes import divide_up, round_up

_LAYER = struct.Struct("<3Q3I4x")
_ATTENTION = struct.Struct(f"<5Q{NORM.size}s{NORM.size}s{NORM.size}s{_LAYER.size}s9I2fI")
_ITEMS_A_QUAD = 16  # gives each work-item of `attend_prompt` one task a phase, with heads of 128


def attention_launches(binder: Binder, op: Attention) -> Iterator[Launch]:
    kernels, plan, program = binder.kernels, binder.plan, binder.plan.program
    head_size, kv_heads, parts = op.cache.head_size, op.cache.heads, most_parts(op)
    sharing = op.heads // kv_heads
    v_norm = binder.norm(None) if op.v_eps is None else NORM.pack(binder.address(None), op.v_eps)

    def launch(name: str, size: int, grid: Grid, quads: int = 0, quad_bytes: int = 0) -> Launch:
        packed = _ATTENTION.pack(
            *(binder.offset(buffer) for buffer in (op.q, op.k, op.v, op.out)),
            plan.scratch.parts,
            *(binder.norm(op.q_norm), binder.norm(op.k_norm), v_norm, _layer(plan, op.cache), sharing),
            *(program.first_pairs[op.rope], len(op.rope.frequencies), op.rope.interleaved, parts, quads),
            *(not program.encoder_context, op.gated, op.growth_period, op.score_scale, op.growth),
            op.q.per_output,
        )
        room = [cl.LocalMemory(quads * quad_bytes)] if quads else []
        kernel = kernels.attention(program.kv_type, name in ("attend_generated", "combine"), name, size)
        return binder.bind(kernel, size, grid, packed, *room)

    size = kernels.sizes.attend_generated
    spread = GENERATED_TILE // KV_BLOCK_TOKENS if head_size <= MOST_SPREAD_HEAD else 1
    quad_bytes = _quad_bytes(head_size, GENERATED_TILE) + 16 * head_size * spread
    quads = min(divide_up(sharing, 4), kernels.local_bytes // quad_bytes)
    combining = divide_up(op.out.width // 4, size)

    def generated_grid(counts: Counts) -> tuple[int, int]:
        if op.q.per_output:
            return kv_heads * min(counts.output_tiles, parts), counts.outputs
        return kv_heads * min(counts.generated_tiles, parts), counts.generated_runs

    def combining_grid(counts: Counts) -> tuple[int, int]:
        if op.q.per_output:
            return combining * (counts.output_tiles > 1), counts.outputs
        return combining * (counts.generated_tiles > 1), counts.generated

    yield launch("attend_generated", size, generated_grid, quads, quad_bytes)
    yield launch("combine", size, combining_grid)
    if op.q.per_output:
        return

    size, quad_bytes = kernels.sizes.attend_prompt, _quad_bytes(head_size, PROMPT_TILE)
    storing = divide_up(kv_heads * head_size // 2, size)
    if op.k:
        yield launch("store_kv", size, lambda counts: (storing, counts.prompt))
    prompt_quads = max(min(size // _ITEMS_A_QUAD, kernels.local_bytes // quad_bytes) // 2 * 2, 2)

    def prompt_grid(counts: Counts) -> tuple[int, int]:
        return kv_heads * divide_up(counts.longest_prompt_run * sharing, 4 * prompt_quads), counts.prompt_runs

    yield launch("attend_prompt", size, prompt_grid, prompt_quads, quad_bytes)


def _layer(plan: Plan, cache: Cache) -> bytes:
    stride = plan.block_pages(store_of(cache)) * plan.budget.page_bytes
    window = min(cache.window, NO_WINDOW - 1) or NO_WINDOW
    return _LAYER.pack(stride, *plan.cache_places[cache], cache.heads, cache.head_size, window)


def _quad_bytes(head_size: int, tile: int) -> int:
    """As `quad_at` lays it out, without `mixed`."""
    return 16 * (4 + tile // 4 + tile + round_up(head_size, 64))
