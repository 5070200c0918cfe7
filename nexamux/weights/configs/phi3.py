"""Phi-3 and Phi-4: Q, K and V are one matrix, as are the gate and up."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from nexamux.errors import ModelError
from nexamux.weights.configs.blueprint import Blueprint
from nexamux.weights.configs.config import Decoder, require
from nexamux.weights.families import Phi3Shape
from nexamux.weights.json_file import Positive, Size


class Phi3(Decoder, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    original_max_position_embeddings: Annotated[int, Meta(ge=2, le=1 << 24)] = 4096
    sliding_window: Size | None = None

    def blueprint(self) -> Blueprint:
        require(hidden_act=(self.hidden_act, "silu"))
        shape = self.shape(Phi3Shape, "phi3", self.rope_base, window=self.sliding_window or 0)
        rope, rotated = self.rope, int(shape.head_size * self.rotated_share)
        if rope.kind in ("su", "yarn"):  # its names in the first checkpoints
            rope.rope_type = "longrope"
        rope.check("phi3", "default", "longrope")
        if rope.kind == "default":
            return Blueprint(replace(shape, rope_dims=rotated, original_context=shape.context))
        original = self.original_max_position_embeddings
        require(factor=(rope.factor or shape.context / original, shape.context / original))
        if not len(rope.long_factor) == len(rope.short_factor) == rotated // 2:
            raise ModelError(f"config.json's long_factor and short_factor need {rotated // 2} entries.")
        factors = {
            "rope_factors_long.weight": np.array(rope.long_factor),
            "rope_factors_short.weight": np.array(rope.short_factor),
        }
        return Blueprint(replace(shape, rope_dims=rotated, original_context=original), computed=factors)
