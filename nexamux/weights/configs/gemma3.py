"""Gemma 3. A multimodal checkpoint leaves out whatever has its default."""

from typing import Literal

import numpy as np
from msgspec import Struct, field

from nexamux.weights.configs.blueprint import PLUS_ONE, Blueprint, Change
from nexamux.weights.configs.config import Heads, HeadSize, Layers, Rope, Sizes, require
from nexamux.weights.families import Gemma3Shape
from nexamux.weights.json_file import Positive, Size

_LAYERS_OF_27B = 62


class Ropes(Struct):
    full_attention: Rope | None = None
    sliding_attention: Rope = field(default_factory=Rope)


class Gemma(Sizes, kw_only=True):
    """What Gemma 4 has too."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads | None = 4
    head_dim: HeadSize | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    rope_parameters: Ropes = field(default_factory=Ropes)
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | str | None = None

    def common_sizes(self, arch: str, window: int, local_base: float = 1e4) -> dict[str, float]:
        local = self.rope_parameters.sliding_attention
        local.check(arch, "default")
        require(
            hidden_activation=(self.hidden_activation, "gelu_pytorch_tanh"),
            attn_logit_softcapping=(self.attn_logit_softcapping, None),
            use_bidirectional_attention=(self.use_bidirectional_attention in (True, "all"), False),
            partial_rotary_factor=(local.partial_rotary_factor or 1, 1),
        )
        return {
            "window": window,
            "local_rope_base": local.rope_theta or local_base,
            "softcap": self.final_logit_softcapping or 0.0,
        }


class Gemma3(Gemma, kw_only=True):
    num_hidden_layers: Layers = 26
    vocab_size: Size = 262208
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    query_pre_attn_scalar: Positive = 256.0
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    rope_scaling: Rope | None = None

    def blueprint(self) -> Blueprint:
        rope = self.rope_scaling or self.rope_parameters.full_attention or Rope()
        rope.check("gemma3", "default", "linear")
        require(partial_rotary_factor=(rope.partial_rotary_factor or 1, 1))
        own = self.common_sizes("gemma3", self.sliding_window, self.rope_local_base_freq)
        shape = rope.scaled(self.shape(Gemma3Shape, "gemma3", rope.rope_theta or self.rope_theta, **own))
        period = self.period(self.layer_types) if self.layer_types else self.sliding_window_pattern
        # GGUF's scale of the scores follows from the sizes. Q's norm makes up for any other.
        implied = shape.hidden / shape.heads if shape.layers == _LAYERS_OF_27B else shape.head_size
        factor = np.float32((implied / self.query_pre_attn_scalar) ** 0.5)
        changes = {"attn_q_norm.weight": Change(values=lambda w: (w + 1) * factor), "norm.weight": PLUS_ONE}
        return Blueprint(shape, {"attention.sliding_window_pattern": period}, changes)
