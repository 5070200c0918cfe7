"""The parts of config.json that all decoders have. Defaults, here and in each family, are `transformers`'."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from nexamux.errors import ModelError
from nexamux.weights.header import quoted
from nexamux.weights.json_file import Positive, Size
from nexamux.weights.shape import Shape, Yarn

S = TypeVar("S", bound=Shape)

Layers = Annotated[int, Meta(ge=1, le=1024)]
Heads = Annotated[int, Meta(ge=1, le=1024)]
HeadSize = Annotated[int, Meta(ge=1, le=4096)]
Share = Annotated[float, Meta(gt=0, le=1)]

_ROPE_FIELDS = {
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", "original_max_position_embeddings"),
    "longrope": ("long_factor", "short_factor"),
}


class Rope(Struct, forbid_unknown_fields=True):
    """An unknown field is an error, and those that GGUF can't record must have their usual value."""

    rope_type: str | None = None
    type: str = "default"  # the older name of rope_type
    rope_theta: Positive | None = None
    factor: Positive = 0.0
    original_max_position_embeddings: Size = 0
    low_freq_factor: Positive = 0.0
    high_freq_factor: Positive = 0.0
    beta_fast: Annotated[float, Meta(ge=32, le=32)] = 32.0
    beta_slow: Annotated[float, Meta(ge=1, le=1)] = 1.0
    partial_rotary_factor: Share | None = None
    long_factor: list[Positive] = []
    short_factor: list[Positive] = []
    # For text, the sections of an image's RoPE all have one position.
    mrope_section: list[int] = []
    mrope_interleaved: bool = True

    @property
    def kind(self) -> str:
        return self.rope_type or self.type

    def check(self, arch: str, *kinds: str) -> None:
        if self.kind not in kinds:
            raise ModelError(f"RoPE scaling of type {quoted(self.kind)} is not supported for {arch}.")
        if missing := [field for field in _ROPE_FIELDS.get(self.kind, ()) if not getattr(self, field)]:
            raise ModelError(f"config.json's {self.kind} RoPE scaling lacks {', '.join(missing)}.")

    def scaled(self, shape: S) -> S:
        """With the kinds of scaling that metadata alone describes."""
        if self.kind == "yarn":
            original = self.original_max_position_embeddings or shape.context
            context = max(shape.context, int(original * self.factor))
            return replace(shape, yarn=Yarn(self.factor, original), context=context)
        return replace(shape, rope_stretch=self.factor) if self.kind == "linear" else shape


class Sizes(Struct, kw_only=True):
    num_hidden_layers: Layers
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Heads
    vocab_size: Size
    max_position_embeddings: Size
    num_key_value_heads: Heads | None = None
    head_dim: HeadSize | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False

    def shape(self, kind: type[S], arch: str, rope_base: float, **own: Any) -> S:
        heads = self.num_attention_heads
        return kind(
            arch,
            layers=self.num_hidden_layers,
            hidden=self.hidden_size,
            ffn=self.intermediate_size,
            heads=heads,
            kv_heads=self.num_key_value_heads or heads,
            head_size=checked_head_size(self.head_dim or self.hidden_size // heads),
            vocab=self.vocab_size,
            tied=self.tie_word_embeddings,
            context=self.max_position_embeddings,
            eps=self.rms_norm_eps,
            rope_base=rope_base,
            **own,
        )

    def check_layers(self, kinds: Sequence[str]) -> None:
        if len(kinds) != self.num_hidden_layers:
            raise ModelError(f"config.json has {len(kinds)} layer_types for {self.num_hidden_layers} layers.")

    def period(self, kinds: Sequence[str]) -> int:
        """Of the layers with full attention, where GGUF has no place for a list of them."""
        self.check_layers(kinds)
        full = [place + 1 for place, kind in enumerate(kinds) if kind == "full_attention"]
        period = full[0] if full else len(kinds) + 1
        if full != list(range(period, len(kinds) + 1, period)):
            raise ModelError("config.json's layer_types don't repeat evenly, which is not supported.")
        return period


class Decoder(Sizes, kw_only=True):
    """With one RoPE for all layers."""

    hidden_act: str = "silu"
    rope_theta: Positive = 1e4
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # holds the others about RoPE, from transformers 5 on
    partial_rotary_factor: Share = 1.0

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def rotated_share(self) -> float:
        return self.rope.partial_rotary_factor or self.partial_rotary_factor


def checked_head_size(size: int) -> int:
    if size not in range(16, 513, 16):
        raise ModelError(f"The head size is {size}; only multiples of 16 up to 512 are supported.")
    return size


def require(**fields: tuple[object, object]) -> None:
    """Each has its value, and then the only one that is supported."""
    for field, (found, supported) in fields.items():
        if found != supported:
            raise ModelError(f"config.json sets {field} to {quoted(found)}, which is not supported.")
