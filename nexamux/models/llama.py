"""Llama, and the pieces of it that other architectures keep. Mixtral is Llama with experts."""

from nexamux.backends.ops import Activation, Buffer, Source
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder


def queries_keys_values(r: Recorder, h: Source, gated: bool = False) -> list[Buffer]:
    c = r.config
    widths = {"attn_q": c.q_width * (2 if gated else 1), "attn_k": c.kv_width, "attn_v": c.kv_width}
    return r.matmuls(h, widths, stacked="attn_qkv")


def gated(r: Recorder, h: Source, activation: Activation = Activation.SILU) -> Source:
    gate, up = r.matmuls(h, {"ffn_gate": r.config.ffn, "ffn_up": r.config.ffn}, stacked="ffn_up")
    return r.glu(gate, up, activation)


def add_feed_forward(r: Recorder, x: Buffer, h: Source) -> Buffer:
    if r.config.experts:
        return r.experts(h, r.matmul(h, "ffn_gate_inp", r.config.experts), total=x)
    return r.add_matmul(x, gated(r, h), "ffn_down")


def layer(r: Recorder, x: Buffer, head_norms: bool = False) -> Buffer:
    q, k, v = queries_keys_values(r, r.rms_norm(x, "attn_norm"))
    x = r.add_matmul(x, r.attention(q, k, v, head_norms=head_norms), "attn_output")
    return add_feed_forward(r, x, r.rms_norm(x, "ffn_norm"))


LLAMA = Architecture(layer, interleaved_rope=True, plain=True)
# Its files stack the matrices that read one source.
PHI3 = Architecture(layer)
