"""LFM2: a layer with no KV heads is a short convolution between two gates. The others are Qwen3's."""

from nexamux.backends.ops import Activation, Buffer
from nexamux.models import llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder


def layer(r: Recorder, x: Buffer) -> Buffer:
    if r.config.kv_heads:
        return llama.layer(r, x, head_norms=True)
    widths = dict.fromkeys(("gate before", "gate after", "to convolve"), x.width)
    before, after, y = r.split_matmul(r.rms_norm(x, "attn_norm"), "shortconv.in_proj", widths)
    y = r.convolution(r.glu(before, y, Activation.IDENTITY), "shortconv.conv", "shortconv.l_cache")
    x = r.add_matmul(x, r.glu(after, r.wanted(y), Activation.IDENTITY), "shortconv.out_proj")
    return llama.add_feed_forward(r, x, r.rms_norm(x, "ffn_norm"))


LFM2 = Architecture(layer, output_norm="token_embd_norm")
