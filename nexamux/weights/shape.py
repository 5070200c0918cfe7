"""The dimensions of a model to be written, and the metadata and tensors that they call for."""

from dataclasses import dataclass

from nexamux.weights.writer import Metadata, Value

Shapes = dict[str, tuple[int, ...]]

# Matrices that stay F32 whatever the file's type.
_ALWAYS_F32 = ("ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight")


def is_always_f32(name: str, dims: tuple[int, ...]) -> bool:
    return len(dims) == 1 or name.endswith(_ALWAYS_F32)


@dataclass(frozen=True, slots=True)
class Yarn:
    factor: float
    original_context: int


@dataclass(frozen=True, slots=True)
class Shape:
    """Of Llama and its close kin. `families.py` has the others."""

    arch: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    tied: bool = True  # the embedding is also the output matrix
    context: int = 8192
    eps: float = 1e-6
    rope_base: float = 1e6
    rope_dims: int | None = None  # None turns the whole head
    rope_stretch: float | None = None  # linear scaling: positions are divided by this
    yarn: Yarn | None = None
    pooling: int = 0  # GGUF's pooling_type, of a model that embeds
    window: int = 0
    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 0  # if it is not `ffn`

    def metadata(self) -> Metadata:
        own = self.settings()
        return {"general.architecture": self.arch} | {f"{self.arch}.{key}": own[key] for key in own}

    def settings(self) -> dict[str, Value]:
        """The metadata, without the architecture's prefix."""
        own: dict[str, Value] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "feed_forward_length": self.ffn,
            "vocab_size": self.vocab,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(self.eps),
            "rope.dimension_count": self.rope_dims or self.head_size,
            "rope.freq_base": float(self.rope_base),
        }
        optional = {
            "pooling_type": self.pooling,
            "attention.sliding_window": self.window,
            "expert_count": self.experts,
            "expert_used_count": self.experts_used,
            "expert_feed_forward_length": self.expert_ffn,
        }
        own |= {key: value for key, value in optional.items() if value}
        if self.rope_stretch:
            own["rope.scaling.type"] = "linear"
            own["rope.scaling.factor"] = float(self.rope_stretch)
        if self.yarn:
            own["rope.scaling.type"] = "yarn"
            own["rope.scaling.factor"] = float(self.yarn.factor)
            own["rope.scaling.original_context_length"] = self.yarn.original_context
        return own

    def tensor_shapes(self) -> Shapes:
        """Every required tensor in the order of use, so that a layer is one range of the file."""
        layers = map(self.layer_shapes, range(self.layers))
        return {
            **self.first_shapes(),
            **{f"blk.{index}.{name}": layer[name] for index, layer in enumerate(layers) for name in layer},
            f"{'token_embd_norm' if self.arch == 'lfm2' else 'output_norm'}.weight": (self.hidden,),
            **({} if self.tied else {"output.weight": (self.vocab, self.hidden)}),
        }

    def first_shapes(self) -> Shapes:
        return {"token_embd.weight": (self.vocab, self.hidden)}

    def layer_shapes(self, layer: int) -> Shapes:
        return self.attention_shapes() | self.ffn_shapes()

    def attention_shapes(self) -> Shapes:
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: Shapes = {
            "attn_norm.weight": (self.hidden,),
            "attn_q.weight": (q_width, self.hidden),
            "attn_k.weight": (kv_width, self.hidden),
            "attn_v.weight": (kv_width, self.hidden),
        }
        if self.arch == "qwen2":
            shapes |= {"attn_q.bias": (q_width,), "attn_k.bias": (kv_width,), "attn_v.bias": (kv_width,)}
        elif self.arch.startswith(("qwen3", "gemma", "lfm2")):
            shapes |= {"attn_q_norm.weight": (self.head_size,), "attn_k_norm.weight": (self.head_size,)}
        elif self.arch.startswith("bitnet"):
            shapes |= {"attn_sub_norm.weight": (q_width,), "ffn_sub_norm.weight": (self.ffn,)}
        return shapes | {"attn_output.weight": (self.hidden, q_width)}

    def ffn_shapes(self, norm: str = "ffn_norm") -> Shapes:
        shapes: Shapes = {f"{norm}.weight": (self.hidden,)}
        if not self.experts:
            return shapes | self.gated_shapes(self.ffn)
        one = self.gated_shapes(self.expert_ffn or self.ffn, "_exps")
        shapes["ffn_gate_inp.weight"] = (self.experts, self.hidden)
        return shapes | {name: (self.experts, *dims) for name, dims in one.items()}

    def gated_shapes(self, width: int, suffix: str = "") -> Shapes:
        return {
            f"ffn_gate{suffix}.weight": (width, self.hidden),
            f"ffn_up{suffix}.weight": (width, self.hidden),
            f"ffn_down{suffix}.weight": (self.hidden, width),
        }
