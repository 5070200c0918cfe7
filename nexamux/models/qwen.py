"""Qwen2 is Llama with biases and NeoX's RoPE pairs. Qwen3 norms each query and key head instead."""

from nexamux.backends.ops import Buffer
from nexamux.models import llama
from nexamux.models.recorder import Architecture, Recorder


def qwen3_layer(r: Recorder, x: Buffer) -> Buffer:
    q, k, v = llama.queries_keys_values(r, x)
    x = r.add_matmul(x, r.attention(q, k, v, head_norms=("attn_q_norm", "attn_k_norm")), "attn_output")
    return r.add_matmul(x, llama.gated(r, x), "ffn_down")


QWEN2 = Architecture(llama.layer)
QWEN3 = Architecture(qwen3_layer)
