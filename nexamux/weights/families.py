"""The shapes of the architectures that are not close kin of Llama, as llama.cpp's converter writes them.

`super()` doesn't work in a dataclass with slots, so a base class is called by its name.
"""

from dataclasses import dataclass, replace
from math import log, sqrt

from nexamux.weights.shape import Shape, Shapes
from nexamux.weights.writer import Value


@dataclass(frozen=True, slots=True)
class Mistral3Shape(Shape):
    """With YaRN, which here leaves the scores' size to `growth`."""

    growth: float = 0.1

    def settings(self) -> dict[str, Value]:
        return Shape.settings(self) | {
            "attention.temperature_scale": float(self.growth),
            "rope.scaling.yarn_log_multiplier": 1.0,
            "rope.scaling.yarn_beta_fast": 32.0,
            "rope.scaling.yarn_beta_slow": 1.0,
        }


@dataclass(frozen=True, slots=True)
class Phi3Shape(Shape):
    original_context: int = 4096  # a longer context calls for LongRoPE

    def settings(self) -> dict[str, Value]:
        own = Shape.settings(self) | {"rope.scaling.original_context_length": self.original_context}
        if (stretch := self.context / self.original_context) > 1:
            own["rope.scaling.attn_factor"] = sqrt(1 + log(stretch) / log(self.original_context))
        return own

    def first_shapes(self) -> Shapes:
        kinds = ("long", "short") if self.context > self.original_context else ()
        pairs = (self.rope_dims or self.head_size) // 2
        return Shape.first_shapes(self) | {f"rope_factors_{kind}.weight": (pairs,) for kind in kinds}

    def layer_shapes(self, layer: int) -> Shapes:
        return {
            "attn_norm.weight": (self.hidden,),
            "attn_qkv.weight": ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "attn_output.weight": (self.hidden, self.heads * self.head_size),
            "ffn_norm.weight": (self.hidden,),
            "ffn_up.weight": (2 * self.ffn, self.hidden),
            "ffn_down.weight": (self.hidden, self.ffn),
        }


@dataclass(frozen=True, slots=True)
class LFM2Shape(Shape):
    attention_layers: tuple[int, ...] = ()
    taps: int = 3

    def settings(self) -> dict[str, Value]:
        kv_heads = [self.kv_heads * (layer in self.attention_layers) for layer in range(self.layers)]
        return Shape.settings(self) | {"attention.head_count_kv": kv_heads, "shortconv.l_cache": self.taps}

    def layer_shapes(self, layer: int) -> Shapes:
        if layer in self.attention_layers:
            return Shape.layer_shapes(self, layer)
        return {
            "attn_norm.weight": (self.hidden,),
            "shortconv.in_proj.weight": (3 * self.hidden, self.hidden),
            "shortconv.conv.weight": (self.hidden, self.taps),
            "shortconv.out_proj.weight": (self.hidden, self.hidden),
            **self.ffn_shapes(),
        }


@dataclass(frozen=True, slots=True)
class Qwen35Shape(Shape):
    attention_every: int = 4
    key_heads: int = 16  # of the delta net
    value_heads: int = 16
    state_size: int = 128
    taps: int = 4
    draft_layers: int = 0  # the last of `layers`, which predict later tokens

    def settings(self) -> dict[str, Value]:
        pairs = (self.rope_dims or self.head_size) // 2
        return Shape.settings(self) | {
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "full_attention_interval": self.attention_every,
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state_size,
            **({"nextn_predict_layers": self.draft_layers} if self.draft_layers else {}),
            **({"expert_shared_feed_forward_length": self.ffn} if self.experts else {}),
        }

    def layer_shapes(self, layer: int) -> Shapes:
        drafts = layer >= self.layers - self.draft_layers
        if drafts or (layer + 1) % self.attention_every == 0:
            shapes = self.attention_shapes() | {
                "attn_q.weight": (2 * self.heads * self.head_size, self.hidden)
            }
        else:
            shapes = self._delta_net_shapes()
        shapes |= self.ffn_shapes("post_attention_norm")
        if self.experts:
            shapes |= {"ffn_gate_inp_shexp.weight": (self.hidden,), **self.gated_shapes(self.ffn, "_shexp")}
        if drafts:
            shapes["nextn.eh_proj.weight"] = (self.hidden, 2 * self.hidden)
            shapes |= {
                f"nextn.{name}.weight": (self.hidden,) for name in ("enorm", "hnorm", "shared_head_norm")
            }
        return shapes

    def _delta_net_shapes(self) -> Shapes:
        values = self.value_heads * self.state_size
        mixed = 2 * self.key_heads * self.state_size + values
        return {
            "attn_norm.weight": (self.hidden,),
            "attn_qkv.weight": (mixed, self.hidden),
            "attn_gate.weight": (values, self.hidden),
            "ssm_alpha.weight": (self.value_heads, self.hidden),
            "ssm_beta.weight": (self.value_heads, self.hidden),
            "ssm_conv1d.weight": (mixed, self.taps),
            "ssm_a": (self.value_heads,),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_norm.weight": (self.state_size,),
            "ssm_out.weight": (self.hidden, values),
        }


@dataclass(frozen=True, slots=True)
class Gemma3Shape(Shape):
    """`rope_base` and RoPE's scaling are the global layers'."""

    local_rope_base: float = 1e4
    softcap: float = 0.0

    def settings(self) -> dict[str, Value]:
        own = Shape.settings(self) | {"rope.freq_base_swa": float(self.local_rope_base)}
        return own | ({"final_logit_softcapping": float(self.softcap)} if self.softcap else {})

    def layer_shapes(self, layer: int) -> Shapes:
        return {
            **self.attention_shapes(),
            "post_attention_norm.weight": (self.hidden,),
            **self.ffn_shapes(),
            "post_ffw_norm.weight": (self.hidden,),
        }


@dataclass(frozen=True, slots=True)
class Gemma4Shape(Gemma3Shape):
    """`head_size` and `kv_heads` are the local layers'."""

    global_layers: tuple[int, ...] = ()
    global_head_size: int = 512
    global_kv_heads: int = 0  # if not 0, the global layers also use their keys as values
    shared_kv_layers: int = 0
    shared_ffn: int = 0  # of the layers that share KV, if it is not `ffn`
    per_layer_width: int = 0  # of a token's embedding for each layer

    def settings(self) -> dict[str, Value]:
        layers = list(map(self._of_layer, range(self.layers)))
        return Gemma3Shape.settings(self) | {
            "feed_forward_length": [shape.ffn for shape in layers],
            "attention.head_count_kv": [shape.kv_heads for shape in layers],
            "attention.sliding_window_pattern": [n not in self.global_layers for n in range(self.layers)],
            "attention.shared_kv_layers": self.shared_kv_layers,
            "embedding_length_per_layer_input": self.per_layer_width,
            **{
                name + suffix: size
                for name in ("attention.key_length", "attention.value_length", "rope.dimension_count")
                for suffix, size in (("", self.global_head_size), ("_swa", self.head_size))
            },
        }

    def first_shapes(self) -> Shapes:
        shapes = Shape.first_shapes(self) | {"rope_freqs.weight": (self.global_head_size // 2,)}
        if width := self.per_layer_width:
            shapes["per_layer_token_embd.weight"] = (self.vocab, self.layers * width)
            shapes["per_layer_model_proj.weight"] = (self.layers * width, self.hidden)
            shapes["per_layer_proj_norm.weight"] = (width,)
        return shapes

    def layer_shapes(self, layer: int) -> Shapes:
        shapes, vector = Gemma3Shape.layer_shapes(self._of_layer(layer), layer), (self.hidden,)
        if self.global_kv_heads and layer in self.global_layers:
            del shapes["attn_v.weight"]
        if self.experts:
            shapes |= {
                "ffn_gate_inp.scale": vector,
                "ffn_gate_inp.weight": (self.experts, self.hidden),
                **{
                    f"{name}.weight": vector
                    for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
                },
                "ffn_down_exps.scale": (self.experts,),
                "ffn_gate_up_exps.weight": (self.experts, 2 * self.expert_ffn, self.hidden),
                "ffn_down_exps.weight": (self.experts, self.hidden, self.expert_ffn),
            }
        if width := self.per_layer_width:
            shapes |= {
                "inp_gate.weight": (width, self.hidden),
                "proj.weight": (self.hidden, width),
                "post_norm.weight": vector,
            }
        return shapes | {"layer_output_scale.weight": (1,)}

    def _of_layer(self, layer: int) -> "Gemma4Shape":
        """Without its experts."""
        is_global, shares = layer in self.global_layers, layer >= self.layers - self.shared_kv_layers
        return replace(
            self,
            head_size=self.global_head_size if is_global else self.head_size,
            kv_heads=self.global_kv_heads if is_global and self.global_kv_heads else self.kv_heads,
            ffn=self.shared_ffn if shares and self.shared_ffn else self.ffn,
            experts=0,
        )
