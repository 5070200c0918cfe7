"""Qwen3.5: a gated delta net in most layers, and gated attention in the rest."""

from dataclasses import replace
from typing import Literal

import numpy as np

from nexamux.errors import ModelError
from nexamux.weights.configs.blueprint import PLUS_ONE, Blueprint, Change, transposed
from nexamux.weights.configs.config import Decoder, Heads, HeadSize, Share, require
from nexamux.weights.families import Qwen35Shape
from nexamux.weights.json_file import Size


class Qwen35(Decoder, kw_only=True):
    head_dim: HeadSize | None = 256
    num_key_value_heads: Heads | None = 4
    partial_rotary_factor: Share = 0.25
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32

    def blueprint(self) -> Blueprint:
        self.rope.check("qwen35", "default", "yarn")
        require(
            hidden_act=(self.hidden_act, "silu"),
            linear_value_head_dim=(self.linear_value_head_dim, self.linear_key_head_dim),
        )
        shape = self.shape(
            Qwen35Shape,
            "qwen35",
            self.rope_base,
            attention_every=self.period(self.layer_types)
            if self.layer_types
            else self.full_attention_interval,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            state_size=self.linear_key_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        shape = replace(self.rope.scaled(shape), rope_dims=int(shape.head_size * self.rotated_share))
        return Blueprint(shape, changes=self._changes())

    def _changes(self) -> dict[str, Change]:
        """A checkpoint keeps a key head's value heads together. In GGUF the key heads take turns."""
        keys, size = self.linear_num_key_heads, self.linear_key_head_dim
        each, left_over = divmod(self.linear_num_value_heads, keys)
        if left_over:
            raise ModelError("config.json's linear_num_value_heads is no multiple of linear_num_key_heads.")
        heads, values = transposed(keys, each), transposed(keys, each, size)
        channels = np.concatenate([np.arange(2 * keys * size), 2 * keys * size + values])
        return {
            **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), Change(rows=channels)),
            **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias"), Change(rows=heads)),
            "attn_gate.weight": Change(rows=values),
            "ssm_out.weight": Change(columns=values),
            "ssm_a": Change(rows=heads, values=lambda logs: -np.exp(logs)),
            "ssm_norm.weight": Change(),
            "norm.weight": PLUS_ONE,
        }
