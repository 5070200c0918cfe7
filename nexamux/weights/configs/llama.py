"""Llama, and those that differ from it by a tensor or two: Mistral, Qwen2, Qwen3 and BitNet."""

from dataclasses import replace
from math import pi
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from nexamux.errors import ModelError
from nexamux.weights.configs.blueprint import Blueprint, Change, transposed
from nexamux.weights.configs.config import Decoder, HeadSize, require
from nexamux.weights.json_file import Positive
from nexamux.weights.shape import Shape


class Llama(Decoder, kw_only=True):
    arch: ClassVar[str] = "llama"
    activation: ClassVar[str] = "silu"

    use_sliding_window: bool = False
    rope_interleaved: bool = False

    def blueprint(self) -> Blueprint:
        require(
            hidden_act=(self.hidden_act, self.activation),
            partial_rotary_factor=(self.rotated_share, 1),
            use_sliding_window=(self.use_sliding_window, False),
            rope_interleaved=(self.rope_interleaved, False),
        )
        rope, computed = self.rope, {}
        rope.check(self.arch, "default", "linear", "yarn", *["llama3"] * (self.arch == "llama"))
        shape = rope.scaled(self.shape(Shape, self.arch, self.rope_base))
        if rope.kind == "llama3":
            # Pairs that turn often in the original context keep their speed; the slowest are slowed.
            frequencies = shape.rope_base ** -(np.arange(0, shape.head_size, 2) / shape.head_size)
            turns = frequencies * rope.original_max_position_embeddings / (2 * pi)
            speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
            computed["rope_freqs.weight"] = 1 / speeds
        changes = interleaving(shape) if self.arch == "llama" else {}
        return Blueprint(shape, changes=changes, computed=computed)


class Mistral(Llama, kw_only=True):
    sliding_window: Annotated[int, Meta(ge=1)] | None = 4096
    layer_types: tuple[str, ...] = ()

    def blueprint(self) -> Blueprint:
        plain = super().blueprint()
        if self.sliding_window and self.sliding_window < plain.shape.context:
            if "full_attention" in self.layer_types:
                raise ModelError(
                    "config.json's layer_types give a window to only some layers, which is not supported."
                )
            return replace(plain, shape=replace(plain.shape, window=self.sliding_window))
        return plain


class Qwen2(Llama, kw_only=True):
    arch = "qwen2"


class Qwen3(Llama, kw_only=True):
    arch = "qwen3"

    head_dim: HeadSize | None = 128


class BitNet(Llama, kw_only=True):
    arch = "bitnet-b1.58"
    activation = "relu2"

    hidden_act: str = "relu2"
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 5e5


def interleaving(shape: Shape) -> dict[str, Change]:
    """RoPE pairs row i with row i + half of its head in a checkpoint, and with its neighbour in GGUF."""
    head = transposed(2, shape.head_size // 2)
    return {
        name: Change(rows=(np.arange(heads)[:, None] * shape.head_size + head).ravel())
        for name, heads in (("attn_q.weight", shape.heads), ("attn_k.weight", shape.kv_heads))
    }
