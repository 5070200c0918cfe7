"""Gemma 4 is Gemma 3 with options: shared KV, keys as values, experts, and an embedding for each layer.

With the last, a hidden row is x, then the token's plain embedding, then its embedding for each layer.
"""

from dataclasses import replace
from functools import partial

from nexamux.backends.ops import Activation, Buffer, Norm, Projection, Source
from nexamux.backends.table import Table
from nexamux.models import gemma3, llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder


def per_layer_width(r: Recorder) -> int:
    return r.settings.size("embedding_length_per_layer_input", 0, least=0)


def inputs(r: Recorder, embedding: Table) -> Table:
    scaled = gemma3.inputs(r, embedding)
    if not (width := per_layer_width(r)):
        return scaled
    per_layer = r.table("per_layer_token_embd.weight", r.config.layers * width, embedding.rows)
    return replace(scaled, beside=(embedding, replace(per_layer, factor=width**0.5)))


def attention(r: Recorder, h: Source) -> Buffer:
    c, attend = r.config, partial(r.attention, head_norms=True, norms_values=True, scale=1.0)
    r.last_writer = c.layers - 1 - r.settings.size("attention.shared_kv_layers", 0, 0, most=c.layers - 1)
    if c.layer > r.last_writer:
        r.tensors.skip(map(r.in_layer, ("attn_k", "attn_v", "attn_k_norm")))
        return attend(r.matmul(h, "attn_q", c.q_width), None, None)
    if r.has("attn_k") and not r.has("attn_v"):
        q, k = r.matmul(h, "attn_q", c.q_width), r.matmul(h, "attn_k", c.kv_width)
        return attend(q, k, k)
    return attend(*llama.queries_keys_values(r, h))


def feed_forward(r: Recorder, x: Buffer) -> Buffer:
    dense = gemma3.feed_forward(r, x)
    if not (r.config.experts and r.has("ffn_gate_inp")):
        return dense
    logits = r.matmul(r.rms_norm(x, "ffn_gate_inp", ".scale"), "ffn_gate_inp", r.config.experts)
    logits = r.evaluate(logits, x.width**-0.5)
    routed = r.experts(r.rms_norm(x, "pre_ffw_norm_2"), logits, activation=Activation.GELU_TANH)
    return r.add(r.evaluate(r.rms_norm(dense, "post_ffw_norm_1")), r.rms_norm(routed, "post_ffw_norm_2"))


def layer_input(r: Recorder, hidden: Buffer, width: int) -> Buffer:
    """Each layer takes its own rows of the one projection, so that no unit holds it all."""
    c = r.config
    matrix = r.tensors.shared("per_layer_model_proj.weight", c.layers * width, c.hidden)
    weight = r.tensors.shared("per_layer_proj_norm.weight", width)
    out = Buffer("projected embedding", width, hidden.per_output)
    rows = matrix.row_range(c.layer * width, (c.layer + 1) * width)
    r.project(
        Source(hidden.columns(c.hidden, c.hidden)), Projection(rows, out, scale=matrix.trailing_scale())
    )
    looked_up = hidden.columns(2 * c.hidden + c.layer * width, width)
    return r.add(looked_up, Source(out, norm=Norm(weight, c.eps)), 2**-0.5)


def layer(r: Recorder, x: Buffer) -> Buffer:
    name = "layer_output_scale"
    scale = float(r.tensors.values(r.in_layer(name), 1)[0]) if r.has(name) else 1.0
    x = gemma3.add_attended(r, x, attention(r, r.rms_norm(x, "attn_norm")))
    y = r.rms_norm(feed_forward(r, x), "post_ffw_norm")
    if width := per_layer_width(r):
        x, own = r.add(x, y), layer_input(r, x.whole, width)
        y = r.glu(r.matmul(x, "inp_gate", width), own, Activation.GELU_TANH)
        y = r.rms_norm(r.matmul(y, "proj", x.width), "post_norm")
    return r.add(x, y, scale)


GEMMA4 = Architecture(layer, inputs, global_every=6)
