"""The sizes of each layer, from a model's metadata."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from nexamux.backends.ops import Rope
from nexamux.errors import ModelError
from nexamux.models.inventory import Inventory
from nexamux.models.rope import local_rope, read_rope
from nexamux.models.settings import LONGEST_CONTEXT, Settings

_MOST_LAYERS = 1024
_LARGEST_HEAD = 512
_MOST_EXPERTS = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class Conventions:
    """What an architecture's files leave unsaid."""

    interleaved_rope: bool = False
    encoder: bool = False  # each token sees the whole text
    learnt_positions: bool = False  # in place of RoPE
    # If not 0, one layer in this many is global. The rest are local: they have the window, and their own
    # head size and RoPE.
    global_every: int = 0


@dataclass(frozen=True, slots=True)
class Config:
    """Of one layer."""

    layer: int
    layers: int
    hidden: int
    context: int
    eps: float
    experts: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    local: bool
    window: int  # 0 if it sees the whole context

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


def read_configs(settings: Settings, tensors: Inventory, conventions: Conventions) -> list[Config]:
    encoder = conventions.encoder
    if settings.get("attention.causal", bool, not encoder) == encoder:
        raise ModelError(f"Its attention is {'' if encoder else 'not '}causal, unlike its architecture's.")
    eps = settings.get(f"attention.layer_norm{'' if encoder else '_rms'}_epsilon", float)
    if not (isfinite(eps) and eps >= 0):
        raise ModelError(f"Its norm's epsilon is {eps}.")

    blocks = settings.size("block_count", most=_MOST_LAYERS)
    layers = blocks - settings.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    tensors.skip_layers(range(layers, blocks))  # which only draft later tokens

    hidden = settings.size("embedding_length")
    experts = settings.size("expert_count", 0, least=0, most=_MOST_EXPERTS)
    ffns = settings.by_layer("feed_forward_length", layers, 0 if experts else None)
    heads = settings.by_layer("attention.head_count", layers)
    name = "attention.head_count_kv"
    kv_heads = settings.by_layer(name, layers) if name in settings else heads

    context = settings.size("context_length", most=LONGEST_CONTEXT)
    window = settings.size("attention.sliding_window", 0, least=0, most=LONGEST_CONTEXT)
    if encoder and window:  # within which it sees everything, so that none is left
        context = min(context, window)

    size = _head_size(settings, "", hidden // max(1, *heads))
    rotated = _rotated(settings, "", size, size)
    if conventions.learnt_positions:
        rope = Rope(np.empty(0), False)
        settings.number("rope.freq_base", 0)  # which some converters write regardless
    else:
        rope = read_rope(settings, tensors, rotated, conventions.interleaved_rope)
    kinds = {False: (size, rope), True: (size, rope)}
    if conventions.global_every:
        size = _head_size(settings, "_swa", size)
        kinds[True] = size, local_rope(settings, _rotated(settings, "_swa", min(size, rotated), size))

    configs = []
    for layer, local in enumerate(_local_layers(settings, layers, conventions.global_every)):
        if kv_heads[layer] and heads[layer] % kv_heads[layer]:
            raise ModelError(f"Its {heads[layer]} heads can't share {kv_heads[layer]} KV heads evenly.")
        local = local and window > 0
        sizes = ffns[layer], heads[layer], kv_heads[layer], *kinds[local]
        seen = window if local and window < context else 0
        configs.append(Config(layer, layers, hidden, context, eps, experts, *sizes, local, seen))
    return configs


def _local_layers(settings: Settings, layers: int, global_every: int) -> list[bool]:
    name = "attention.sliding_window_pattern"
    if settings.is_array(name):
        return list(map(bool, settings.by_layer(name, layers)))
    period = settings.size(name, global_every, least=0)
    return [not period or (layer + 1) % period > 0 for layer in range(layers)]


def _head_size(settings: Settings, suffix: str, default: int) -> int:
    size = settings.size(f"attention.key_length{suffix}", default)
    if size % 16 or size > _LARGEST_HEAD:
        raise ModelError(
            f"Its head size is {size}; only multiples of 16 up to {_LARGEST_HEAD} are supported."
        )
    if settings.size(f"attention.value_length{suffix}", size) != size:
        raise ModelError("Its keys and values differ in size, which is not supported.")
    return size


def _rotated(settings: Settings, suffix: str, default: int, head_size: int) -> int:
    """How many values of each head RoPE turns."""
    rotated = settings.size(f"rope.dimension_count{suffix}", default, most=head_size)
    if rotated % 2:
        raise ModelError(f"RoPE can't turn an odd number of values, {rotated}.")
    return rotated
