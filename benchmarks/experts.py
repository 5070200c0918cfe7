"""Bytes paged in, and tokens a second, for a mixture of experts at several budgets.

    python -m benchmarks.experts
    python -m benchmarks.experts --model Qwen3-30B-A3B-Q4_K_M.gguf --backend opencl

The default is 8 layers of Qwen3-30B-A3B's shape with random weights, whose routers are scaled so that some
experts are chosen far more often than others. Each budget serves the same sampled replies, one after another,
from a cold start. Its bytes are compared with streaming whole layers in the same room, and with the optimum
for the same choices, which evicts the expert needed furthest ahead. The exit status is 1 if, at 40% of the
model, they are more than a third of the first, or if any budget changes the text.
"""

import argparse
import heapq
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np
from platformdirs import user_cache_path

from benchmarks.families import SHAPES
from benchmarks.noise import model_matrix
from nexamux.backends.select import open_device
from nexamux.engine.engine import Engine
from nexamux.engine.request import Sampling
from nexamux.memory.pager import Pager
from nexamux.memory.policy import units_to_keep
from nexamux.memory.popularity import Popularity
from nexamux.memory.tenant import Tenant
from nexamux.sizes import MIB, format_bytes
from nexamux.weights.shape import Shape
from nexamux.weights.synthetic import random_tensors, vocabulary
from nexamux.weights.tensor import TensorType
from nexamux.weights.writer import PendingTensor, write_gguf
from tests.running import Reply

TARGET_SHARE, TARGET_RATIO = 0.4, 1 / 3


@dataclass
class Trial:
    replies: list[list[int]] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)  # experts, once a step each, in layers that lacked any
    paged_bytes: int = 0
    whole_layer_bytes: int = 0
    optimal_bytes: int = 0
    decode_rate: float = 0.0  # of the last reply


def write_skewed(path: Path, shape: Shape, kind: TensorType, skew: float) -> Path:
    """The logits of a layer's n-th most popular expert are n ** -skew times as large as the first's."""
    rng = np.random.default_rng(0)

    def router(name: str) -> PendingTensor:
        sizes = rng.permutation(np.arange(1.0, shape.experts + 1) ** -skew)[:, None] * shape.hidden**-0.5
        return PendingTensor.of_floats(name, rng.standard_normal((shape.experts, shape.hidden)) * sizes)

    tensors = random_tensors(shape, kind, rng, model_matrix)
    tensors = [router(each.name) if each.name.endswith("ffn_gate_inp.weight") else each for each in tensors]
    write_gguf(path, {**shape.metadata(), **vocabulary(shape.vocab)}, tensors)
    return path


def serve(path: Path, backend: str, budget: int, replies: int, prompt_tokens: int, tokens: int) -> Trial:
    trial, start, observe = Trial(), Pager.start, Popularity.observe
    kept: set[int] = set()  # by whole layers
    room = 0

    def counted_start(pager, step):
        nonlocal room
        tenant = pager.tenants[-1]
        room = budget - tenant.costs.scratch_bytes - pager.busy_kv_bytes
        sizes = whole_layers(tenant)
        used = range(len(sizes) if step.output_rows else tenant.program.layers)
        trial.whole_layer_bytes += sum(sizes[unit] for unit in used if unit not in kept)
        kept.update(used)
        kept.intersection_update(units_to_keep(sizes, room))
        return start(pager, step)

    def noted_observe(popularity, layer, rows):
        present, missing = observe(popularity, layer, rows)
        trial.choices += present + missing
        return present, missing

    rng = np.random.default_rng(0)
    with (
        patch.object(Pager, "start", counted_start),
        patch.object(Popularity, "observe", noted_observe),
        Engine(open_device(backend, budget, None), [path], speculate=False) as engine,
    ):
        engine.catalog.refresh()
        [model] = engine.catalog.models
        for seed in range(replies):
            prompt = rng.integers(0, 256, prompt_tokens).tolist()
            sampling = Sampling(temperature=1.0, top_k=40, seed=seed)
            reply = Reply(engine, model.name, prompt, max_tokens=tokens, ignore_eos=True, sampling=sampling)
            reply.next_event()
            started = time.perf_counter()
            trial.replies.append(reply.tokens())
            trial.decode_rate = (tokens - 1) / (time.perf_counter() - started)
        trial.paged_bytes, [tenant] = model.paged_in_bytes, model.parts
        always_used = sum(tenant.unit_bytes)
        trial.optimal_bytes = always_used + optimum(trial.choices, tenant.size_of, room - always_used)
    return trial


def whole_layers(tenant: Tenant) -> list[int]:
    sizes = list(tenant.unit_bytes)
    for layer, units in enumerate(tenant.expert_units):
        sizes[layer] += len(units) * tenant.costs.expert_bytes[layer]
    return sizes


def optimum(choices: Sequence[int], size_of, room: int) -> int:
    """Bytes paged in by Belady's rule, which is exact if the experts are all one size."""
    next_use, seen = [0] * len(choices), {}
    for at in reversed(range(len(choices))):
        next_use[at], seen[choices[at]] = seen.get(choices[at], len(choices) + at), at
    held, furthest, paged = set(), [], 0
    for at, expert in enumerate(choices):
        if expert not in held:
            paged, room = paged + size_of(expert), room - size_of(expert)
            while room < 0 and held:  # entries for uses that are past sink below every live one
                held.remove(victim := heapq.heappop(furthest)[1])
                room += size_of(victim)
            held.add(expert)
        heapq.heappush(furthest, (-next_use[at], expert))
    return paged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "opencl"])
    parser.add_argument("--skew", type=float, default=0.3, help="of the default model; 0 is none")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.25, TARGET_SHARE, 0.7, 1.3])
    parser.add_argument("--replies", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt, and of each reply")
    args = parser.parse_args()
    path = args.model or user_cache_path("nexamux-benchmarks", ensure_exists=True) / f"skew-{args.skew}.gguf"
    if not (args.model or path.exists()):
        write_skewed(path, SHAPES["qwen3-moe-3gb"], TensorType.Q4_K, args.skew)

    print("| Budget | Of the model | Paged in | Of whole layers' | The optimum's | Tokens a second |")
    print("|---|---|---|---|---|---|")
    trials, met = [], True
    for share in args.shares:
        budget = int(share * path.stat().st_size) // MIB * MIB
        trials.append(trial := serve(path, args.backend, budget, args.replies, args.tokens, args.tokens))
        ratio, best = (count / trial.whole_layer_bytes for count in (trial.paged_bytes, trial.optimal_bytes))
        met &= share != TARGET_SHARE or ratio <= TARGET_RATIO
        best_text = f"{best:.1%}" if share < 1 else ""  # a layer that is whole shows no choices
        cells = (
            format_bytes(budget),
            f"{share:.0%}",
            format_bytes(trial.paged_bytes),
            f"{ratio:.1%}",
            best_text,
        )
        print("| " + " | ".join(cells) + f" | {trial.decode_rate:.1f} |", flush=True)
    uses = sorted(Counter(trials[0].choices).values(), reverse=True)
    top_share = sum(uses[: len(uses) // 5]) / sum(uses)
    print(f"\nOf the {len(uses)} experts used, a fifth had {top_share:.0%} of the uses.")
    same = all(trial.replies == trials[0].replies for trial in trials)
    print("The text was the same at every budget." if same else "THE TEXT CHANGED WITH THE BUDGET.")
    sys.exit(not (met and same))


if __name__ == "__main__":
    main()
