"""BitNet norms the input of both output matrices. Microsoft's b1.58 2B4T also gates with ReLU²."""

from functools import partial

from nexamux.backends.ops import Activation, Buffer
from nexamux.models import llama
from nexamux.models.architecture import Architecture
from nexamux.models.recorder import Recorder


def layer(r: Recorder, x: Buffer, activation: Activation) -> Buffer:
    attended = r.attention(*llama.queries_keys_values(r, r.rms_norm(x, "attn_norm")))
    x = r.add_matmul(x, r.rms_norm(attended, "attn_sub_norm"), "attn_output")
    inner = llama.gated(r, r.rms_norm(x, "ffn_norm"), activation)
    return r.add_matmul(x, r.rms_norm(inner, "ffn_sub_norm"), "ffn_down")


BITNET = Architecture(partial(layer, activation=Activation.SILU), plain=True)
BITNET_B1_58 = Architecture(partial(layer, activation=Activation.RELU_SQUARED), plain=True)
