"""BitNet norms the input of both output matrices. Microsoft's b1.58 2B4T also gates with ReLU²."""

from functools import partial

from nexamux.backends.ops import Activation, Buffer
from nexamux.models import llama
from nexamux.models.recorder import Architecture, Recorder


def layer(r: Recorder, x: Buffer, activation: Activation) -> Buffer:
    attended = r.attention(*llama.queries_keys_values(r, x))
    x = r.add_matmul(x, r.rms_norm(attended, "attn_sub_norm"), "attn_output")
    return r.add_matmul(x, r.rms_norm(llama.gated(r, x, activation), "ffn_sub_norm"), "ffn_down")


BITNET = Architecture(partial(layer, activation=Activation.SILU))
BITNET_B1_58 = Architecture(partial(layer, activation=Activation.RELU_SQUARED))
