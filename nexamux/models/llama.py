"""Llama, and the pieces of it that other architectures keep."""

from nexamux.backends.ops import Activation, Buffer, Source
from nexamux.models.recorder import Architecture, Recorder


def queries_keys_values(r: Recorder, x: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    h = r.rms_norm(x, "attn_norm")
    q = r.matmul(h, "attn_q", r.config.q_width)
    k = r.matmul(h, "attn_k", r.config.kv_width)
    v = r.matmul(h, "attn_v", r.config.kv_width)
    return q, k, v


def gated(r: Recorder, x: Buffer, activation: Activation = Activation.SILU) -> Source:
    h = r.rms_norm(x, "ffn_norm")
    return r.glu(r.matmul(h, "ffn_gate", r.config.ffn), r.matmul(h, "ffn_up", r.config.ffn), activation)


def layer(r: Recorder, x: Buffer) -> Buffer:
    x = r.add_matmul(x, r.attention(*queries_keys_values(r, x)), "attn_output")
    return r.add_matmul(x, gated(r, x), "ffn_down")


LLAMA = Architecture(layer, interleaved_rope=True)
