"""A recorded forward pass: plain data that a back end replays for every step."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.ops import Attention, Buffer, Cache, Convolution, DeltaNet, Experts, Op, Rope
from nexamux.sizes import divide_up, round_up
from nexamux.weights.tensor import Tensor

KV_BLOCK_TOKENS = 32
KV_GROUP_VALUES = 32
_PART_ALIGNMENT = 64

# q8_0 cuts each token's head into groups of KV_GROUP_VALUES, of which the last may be half as long. A group
# has the float16 scale nearest to its largest magnitude / 127, and each value its nearest int8 multiple.
KVType = Literal["f16", "q8_0"]

Kept = Cache | Convolution | DeltaNet


class Store(IntEnum):
    """The kinds of block that a sequence keeps between steps."""

    KV = 0  # KV_BLOCK_TOKENS tokens of every cache that has no window
    WINDOW = 1  # the same of every cache that has one; not needed once the widest has passed it
    STATE = 2  # of every Convolution and DeltaNet: one block, whatever the length, that can't be rewound


def store_of(kept: Kept) -> Store:
    return Store.STATE if not isinstance(kept, Cache) else Store.WINDOW if kept.window else Store.KV


@dataclass(frozen=True, slots=True)
class Unit:
    """What is paged as one: a layer without its experts, or a range of the output matrix's rows."""

    name: str
    ops: tuple[Op, ...]

    def tensors(self) -> list[Tensor]:
        return [tensor for op in self.ops for tensor in op.tensors()]

    @property
    def experts(self) -> Experts | None:
        return next((op for op in self.ops if isinstance(op, Experts)), None)

    def kept(self) -> Iterator[Kept]:
        """What its ops write for later steps."""
        for op in self.ops:
            if isinstance(op, Attention) and op.k:
                yield op.cache
            elif isinstance(op, Convolution | DeltaNet):
                yield op


@dataclass(frozen=True, eq=False)
class Program:
    units: tuple[Unit, ...]  # the layers, then the output matrix
    layers: int
    hidden: Buffer  # a step's input, and all that passes from one layer to the next
    logits: Buffer  # is `hidden` in a range that ends before the output matrix
    kv_type: KVType = "f16"
    # Not 0 if attention is not causal. A sequence is then one run of prompt tokens, each of which sees all
    # the others, and a step holds this many tokens if the budget allows.
    encoder_context: int = 0

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return tuple(op for unit in self.units for op in unit.ops)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Whole ones."""
        used = (buffer.whole for op in self.ops for buffer in op.buffers())
        return tuple(dict.fromkeys((self.hidden, self.logits, *used)))

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The layers at which a range may begin or end: none parts a cache from a layer that reads it."""
        spans: dict[Cache, list[int]] = {}
        for layer, unit in enumerate(self.units):
            for op in unit.ops:
                if isinstance(op, Attention):
                    spans.setdefault(op.cache, [layer, layer])[1] = layer
        inside = {layer for first, last in spans.values() for layer in range(first + 1, last + 1)}
        return tuple(layer for layer in range(self.layers + 1) if layer not in inside)

    def cut(self, first_layer: int, stop_layer: int) -> "Program":
        """A range between two `cuts`, with blocks of its own. The output matrix goes with the last layer."""
        if (first_layer, stop_layer) == (0, self.layers):
            return self
        is_last = stop_layer == self.layers
        return replace(
            self,
            units=self.units[first_layer : None if is_last else stop_layer],
            layers=stop_layer - first_layer,
            logits=self.logits if is_last else self.hidden,
        )

    def expert_units(self, layer: int) -> range:
        """Experts are paged as units too, numbered on from `units`."""
        return range(*self._first_experts[layer : layer + 2])

    def tensors_of(self, unit: int) -> list[Tensor]:
        """Of any unit, an expert included."""
        if unit < len(self.units):
            return self.units[unit].tensors()
        layer = bisect_right(self._first_experts, unit) - 1
        op = self.units[layer].experts
        assert op
        return op.matrices(unit - self._first_experts[layer])

    @cached_property
    def _first_experts(self) -> list[int]:
        ops = (unit.experts for unit in self.units[: self.layers])
        return list(accumulate((op.count if op else 0 for op in ops), initial=len(self.units)))

    @cached_property
    def window(self) -> int:
        """The widest, or 0."""
        return max((op.cache.window for op in self.ops if isinstance(op, Attention)), default=0)

    def part_bytes(self, kept: Kept) -> int:
        """Its part of a block. A cache's is keys and values, with their scales if they have any."""
        if not isinstance(kept, Cache):
            return round_up(kept.state_bytes, _PART_ALIGNMENT)
        size, groups = kept.head_size, divide_up(kept.head_size, KV_GROUP_VALUES)
        return 2 * kept.heads * KV_BLOCK_TOKENS * (2 * size if self.kv_type == "f16" else size + 2 * groups)

    @cached_property
    def offsets(self) -> dict[Kept, int]:
        """Where each part begins, in the blocks of its store."""
        offsets, ends = {}, [0] * len(Store)
        for kept in (kept for unit in self.units for kept in unit.kept()):
            offsets[kept] = ends[store_of(kept)]
            ends[store_of(kept)] += self.part_bytes(kept)
        return offsets

    @cached_property
    def layer_bytes(self) -> tuple[tuple[int, ...], ...]:
        """For each layer, its part of a block of each store."""
        return tuple(
            tuple(sum(self.part_bytes(k) for k in unit.kept() if store_of(k) is store) for store in Store)
            for unit in self.units[: self.layers]
        )

    def block_bytes(self, store: Store) -> int:
        """Before a device's rounding. It may be 0."""
        return sum(parts[store] for parts in self.layer_bytes)

    @cached_property
    def first_pairs(self) -> dict[Rope, int]:
        """Where each RoPE begins in a row of `rope_table`."""
        ropes = dict.fromkeys(op.rope for op in self.ops if isinstance(op, Attention))
        return dict(
            zip(ropes, accumulate((len(rope.frequencies) for rope in ropes), initial=0), strict=False)
        )

    @property
    def rope_pairs(self) -> int:
        return len(self._turns[0])

    def rope_table(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """(tokens, pairs, [cos, sin]). Made here because float32 angles are too coarse far into a context."""
        rates, magnitudes = self._turns
        turns = np.exp(positions[:, None] * rates) * magnitudes
        return turns.astype(np.complex64).view(np.float32).reshape(*turns.shape, 2)

    @cached_property
    def _turns(self) -> tuple[NDArray[np.complex128], NDArray[np.float64]]:
        pairs = [(1j * rate, rope.magnitude) for rope in self.first_pairs for rate in rope.frequencies]
        return np.array([rate for rate, _ in pairs], np.complex128), np.array([size for _, size in pairs])

    def bytes_read(self, context_tokens: int) -> int:
        """By a decode step: the weights that it uses, and what the sequence keeps."""
        total = sum(tensor.nbytes for op in self.ops for tensor in op.tensors()) + self.block_bytes(
            Store.STATE
        )
        for op in self.ops:
            if isinstance(op, Attention):
                seen = min(context_tokens, op.cache.window or context_tokens)
                total += self.part_bytes(op.cache) * seen // KV_BLOCK_TOKENS
            elif isinstance(op, Experts):
                total += op.used * sum(matrix.nbytes for matrix in op.matrices(0))
        return total
