"""Ministral 3: Llama with YaRN, whose scores grow with the position and not with the stretch."""

from typing import Annotated

from msgspec import Meta

from nexamux.weights.configs.blueprint import Blueprint
from nexamux.weights.configs.config import Heads, HeadSize, Rope, Sizes, require
from nexamux.weights.configs.llama import interleaving
from nexamux.weights.families import Mistral3Shape
from nexamux.weights.json_file import Positive, Size


class _Rope(Rope):
    llama_4_scaling_beta: Annotated[float, Meta(ge=0, le=1)] = 0.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    max_position_embeddings: Size = 0  # a copy, which nothing reads


class Ministral3(Sizes, kw_only=True):
    num_key_value_heads: Heads | None = 8
    head_dim: HeadSize | None = 128
    rms_norm_eps: Positive = 1e-5
    hidden_act: str = "silu"
    sliding_window: Size | None = None
    rope_parameters: _Rope

    def blueprint(self) -> Blueprint:
        rope = self.rope_parameters
        rope.check("mistral3", "yarn")
        require(
            hidden_act=(self.hidden_act, "silu"),
            partial_rotary_factor=(rope.partial_rotary_factor or 1, 1),
            mscale=(rope.mscale, 1),
            mscale_all_dim=(rope.mscale_all_dim, 1),
        )
        own = {"growth": rope.llama_4_scaling_beta, "window": self.sliding_window or 0}
        shape = rope.scaled(self.shape(Mistral3Shape, "mistral3", rope.rope_theta or 1e4, **own))
        return Blueprint(shape, changes=interleaving(shape))
