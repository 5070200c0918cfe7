"""Encoders, which norm after each block. Nomic's has RoPE in place of learnt positions, and a gate."""

from collections.abc import Callable
from functools import partial

from nexamux.backends.ops import Activation, Buffer, Source
from nexamux.models.recorder import Architecture, Recorder


def gelu(r: Recorder, x: Source) -> Source:
    up = r.matmul(x, "ffn_up", r.config.ffn)
    return r.glu(up, up, Activation.NORMAL_CDF)


def swiglu(r: Recorder, x: Source) -> Source:
    return r.glu(r.matmul(x, "ffn_gate", r.config.ffn), r.matmul(x, "ffn_up", r.config.ffn))


def layer(r: Recorder, x: Buffer, inner: Callable[[Recorder, Source], Source]) -> Buffer:
    widths = {"attn_q": r.config.q_width, "attn_k": r.config.kv_width, "attn_v": r.config.kv_width}
    q, k, v = r.matmuls(x, widths, stacked="attn_qkv")
    x = r.layer_norm(r.add_matmul(x, r.attention(q, k, v), "attn_output"), "attn_output_norm")
    return r.layer_norm(r.add_matmul(x, inner(r, Source(x)), "ffn_down"), "layer_output_norm")


BERT = Architecture(partial(layer, inner=gelu), encoder=True, learnt_positions=True)
NOMIC_BERT = Architecture(partial(layer, inner=swiglu), encoder=True)
