"""Gemma 4: layers differ in their heads, the last may borrow KV, and each may have an embedding."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from nexamux.errors import ModelError
from nexamux.weights.configs.blueprint import Blueprint
from nexamux.weights.configs.config import Heads, HeadSize, Layers, Rope, checked_head_size, require
from nexamux.weights.configs.gemma3 import Gemma
from nexamux.weights.families import Gemma4Shape
from nexamux.weights.json_file import Size

Count = Annotated[int, Meta(ge=0, le=1 << 24)]

_STILL = 1e30  # divides the angle of a pair that doesn't turn
_KV = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


class _Heads(Struct, forbid_unknown_fields=True, frozen=True):
    head_dim: HeadSize | None = None
    num_key_value_heads: Heads | None = None


class Gemma4(Gemma, kw_only=True):
    num_hidden_layers: Layers = 30
    vocab_size: Size = 262144
    sliding_window: Size = 512
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Heads | None = None
    per_layer_config: dict[str, _Heads] | None = None  # in place of those two, in later checkpoints
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Size = 262144

    def blueprint(self) -> Blueprint:
        usual = Rope("proportional", rope_theta=1e6, partial_rotary_factor=0.25)
        rope = self.rope_parameters.full_attention or usual
        rope.check("gemma4", "proportional")
        layers, width = self.num_hidden_layers, self.hidden_size_per_layer_input or 0
        if width:
            require(vocab_size_per_layer_input=(self.vocab_size_per_layer_input, self.vocab_size))
        if self.num_kv_shared_layers >= layers:
            raise ModelError("config.json's num_kv_shared_layers leaves no layer with KV of its own.")
        full = self._global_layers()
        heads = self._global_heads(full)
        if not self.attention_k_eq_v:
            require(
                num_global_key_value_heads=(
                    heads.num_key_value_heads or self.num_key_value_heads,
                    self.num_key_value_heads,
                )
            )
        shape = self.shape(
            Gemma4Shape,
            "gemma4",
            rope.rope_theta or 1e6,
            **self.common_sizes("gemma4", self.sliding_window),
            global_layers=full,
            global_head_size=checked_head_size(heads.head_dim or self.head_dim or 0),
            global_kv_heads=self.attention_k_eq_v
            * (heads.num_key_value_heads or self.num_key_value_heads or 0),
            shared_kv_layers=self.num_kv_shared_layers,
            shared_ffn=2 * self.intermediate_size * self.use_double_wide_mlp,
            per_layer_width=width,
        )
        pairs = np.arange(shape.global_head_size // 2)
        turning = pairs < (rope.partial_rotary_factor or 1) * shape.global_head_size // 2
        sharing = range(layers - self.num_kv_shared_layers, layers)
        return Blueprint(
            shape,
            computed={"rope_freqs.weight": np.where(turning, rope.factor or 1, _STILL)},
            unused=frozenset(f"blk.{layer}.{name}" for layer in sharing for name in _KV),
        )

    def _global_layers(self) -> tuple[int, ...]:
        """The last is always one."""
        last = self.num_hidden_layers - 1
        if not self.layer_types:
            return (*range(5, last, 6), last)
        self.check_layers(self.layer_types)
        return (*(n for n in range(last) if self.layer_types[n] == "full_attention"), last)

    def _global_heads(self, full: tuple[int, ...]) -> _Heads:
        if (listed := self.per_layer_config) is None:
            return _Heads(
                self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
            )
        by_layer = {name.lstrip("0") or "0": listed[name] for name in listed}
        found = [by_layer.get(str(n), _Heads()) for n in range(self.num_hidden_layers)]
        if found != [found[-1] if n in full else _Heads() for n in range(len(found))]:
            raise ModelError("config.json's per_layer_config makes layers of one type differ.")
        return found[-1]


class Gemma4Unified(Gemma4, kw_only=True):
    max_position_embeddings: Size = 262144
    sliding_window: Size = 1024
    hidden_size_per_layer_input: Count | None = 0
