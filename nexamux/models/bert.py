"""Encoders, which norm after each block. Nomic's has RoPE in place of learnt positions, and a gate."""

from collections.abc import Callable
from functools import partial

from nexamux.backends.ops import Activation, Buffer, Source
from nexamux.models import llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder


def gelu(r: Recorder, x: Source) -> Source:
    up = r.matmul(x, "ffn_up", r.config.ffn)
    return r.glu(up, up, Activation.NORMAL_CDF)


def layer(r: Recorder, x: Buffer, inner: Callable[[Recorder, Source], Source]) -> Buffer:
    q, k, v = llama.queries_keys_values(r, Source(x))
    x = r.layer_norm(r.add_matmul(x, r.attention(q, k, v), "attn_output"), "attn_output_norm")
    return r.layer_norm(r.add_matmul(x, inner(r, Source(x)), "ffn_down"), "layer_output_norm")


BERT = Architecture(partial(layer, inner=gelu), encoder=True, learnt_positions=True, plain=True)
NOMIC_BERT = Architecture(partial(layer, inner=llama.gated), encoder=True, plain=True)
