"""Gemma 3 norms what each block returns as well as what it reads. Five layers in six have a window."""

from dataclasses import replace

from nexamux.backends.ops import Activation, Buffer
from nexamux.backends.table import Table
from nexamux.models import llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder

_LAYERS_OF_27B = 62


def inputs(r: Recorder, embedding: Table) -> Table:
    return replace(embedding, factor=r.config.hidden**0.5)


def score_scale(r: Recorder) -> float:
    """llama.cpp's files don't state it."""
    c = r.config
    usual = c.hidden / max(1, c.heads) if c.layers == _LAYERS_OF_27B else c.head_size
    return r.settings.number("attention.scale", usual**-0.5)


def add_attended(r: Recorder, x: Buffer, attended: Buffer) -> Buffer:
    return r.add(x, r.rms_norm(r.matmul(attended, "attn_output", x.width), "post_attention_norm"))


def feed_forward(r: Recorder, x: Buffer) -> Buffer:
    return r.matmul(llama.gated(r, r.rms_norm(x, "ffn_norm"), Activation.GELU_TANH), "ffn_down", x.width)


def layer(r: Recorder, x: Buffer) -> Buffer:
    q, k, v = llama.queries_keys_values(r, r.rms_norm(x, "attn_norm"))
    x = add_attended(r, x, r.attention(q, k, v, head_norms=True, scale=score_scale(r)))
    return r.add(x, r.rms_norm(feed_forward(r, x), "post_ffw_norm"))


GEMMA3 = Architecture(layer, inputs, global_every=6)
