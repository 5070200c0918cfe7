"""LFM2: attention in some layers, and a short convolution in the rest."""

from dataclasses import replace
from typing import Literal

from nexamux.sizes import round_up
from nexamux.weights.configs.blueprint import Blueprint
from nexamux.weights.configs.config import Decoder, Heads, require
from nexamux.weights.families import LFM2Shape
from nexamux.weights.json_file import Positive, Size


class Lfm2(Decoder, kw_only=True):
    intermediate_size: Size = 12288
    block_ff_dim: Size | None = None  # its older name
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    num_key_value_heads: Heads | None = 8
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # likewise
    conv_L_cache: Size = 3
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    def blueprint(self) -> Blueprint:
        self.rope.check("lfm2", "default")
        require(partial_rotary_factor=(self.rotated_share, 1))
        tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        layers = range(self.num_hidden_layers)
        attending = [n for n in layers if self.full_attn_idxs is None or n in self.full_attn_idxs]
        if self.layer_types:
            self.check_layers(self.layer_types)
            attending = [n for n in layers if self.layer_types[n] != "conv"]
        shape = self.shape(
            LFM2Shape, "lfm2", self.rope_base, attention_layers=tuple(attending), taps=self.conv_L_cache
        )
        return Blueprint(replace(shape, ffn=self._ffn(), eps=self.norm_eps, tied=tied))

    def _ffn(self) -> int:
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        if self.block_ffn_dim_multiplier is None:
            return 2 * width // 3
        return round_up(int(self.block_ffn_dim_multiplier * (2 * width // 3)), self.block_multiple_of)
