"""Qwen3.5: most layers are a gated delta net, and the rest are attention with a gate."""

from nexamux.backends.ops import Buffer, Source
from nexamux.models import llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder


def is_recurrent(r: Recorder) -> bool:
    interval, listed = r.settings.size("full_attention_interval", 4), "attention.recurrent_layers"
    if listed in r.settings:
        return bool(r.settings.by_layer(listed, r.config.layers)[r.config.layer])
    return (r.config.layer + 1) % interval > 0


def delta_net(r: Recorder, h: Source) -> Buffer:
    size, key_heads, heads = map(r.settings.size, ("ssm.state_size", "ssm.group_count", "ssm.time_step_rank"))
    qkv = r.matmul(h, "attn_qkv", (2 * key_heads + heads) * size)
    gate = r.matmul(h, "attn_gate", heads * size)
    alpha, beta = r.matmul(h, "ssm_alpha", heads), r.matmul(h, "ssm_beta", heads)
    qkv = r.convolution(qkv, "ssm_conv1d", "ssm.conv_kernel", silu=True)
    return r.delta_net(qkv, alpha, beta, gate, key_heads)


def add_experts(r: Recorder, x: Buffer, h: Source) -> Buffer:
    """Beside the routed ones, every token takes a shared expert, as much as its gate allows."""
    width = r.settings.size("expert_shared_feed_forward_length", r.config.ffn)
    logits, share = r.matmul(h, "ffn_gate_inp", r.config.experts), r.matmul(h, "ffn_gate_inp_shexp", 1)
    inner = r.glu(r.matmul(h, "ffn_gate_shexp", width), r.matmul(h, "ffn_up_shexp", width))
    x = r.experts(h, logits, total=x)
    return r.add(x, Source(r.matmul(inner, "ffn_down_shexp", x.width)), gate=share)


def layer(r: Recorder, x: Buffer) -> Buffer:
    h = r.rms_norm(x, "attn_norm")
    if is_recurrent(r):
        x = r.add_matmul(x, delta_net(r, h), "ssm_out")
    else:
        q, k, v = llama.queries_keys_values(r, h, gated=True)
        x = r.add_matmul(x, r.attention(q, k, v, head_norms=True, gated=True), "attn_output")
    h = r.rms_norm(x, "post_attention_norm")
    return add_experts(r, x, h) if r.config.experts else llama.add_feed_forward(r, x, h)


QWEN35 = Architecture(layer)
