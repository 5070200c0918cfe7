"""Qwen2 is Llama with biases and NeoX's RoPE pairs. Qwen3 norms each query and key head instead."""

from functools import partial

from nexamux.models import llama
from nexamux.models.architecture import Architecture

QWEN2 = Architecture(llama.layer, plain=True)
QWEN3 = Architecture(partial(llama.layer, head_norms=True), plain=True)
