"""Mistral 3 is Llama whose attention gets sharper each time a sequence outgrows the original context."""

from nexamux.backends.ops import Buffer
from nexamux.models import llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder
from nexamux.models.settings import LONGEST_CONTEXT


def layer(r: Recorder, x: Buffer) -> Buffer:
    growth = r.settings.number("attention.temperature_scale", 0)
    period = r.settings.size("rope.scaling.original_context_length", r.config.context, most=LONGEST_CONTEXT)
    q, k, v = llama.queries_keys_values(r, r.rms_norm(x, "attn_norm"))
    x = r.add_matmul(x, r.attention(q, k, v, growth=(growth, period)), "attn_output")
    return llama.add_feed_forward(r, x, r.rms_norm(x, "ffn_norm"))


MISTRAL3 = Architecture(layer, interleaved_rope=True)
