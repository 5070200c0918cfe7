"""Paging by experts: on the strict device, and at last with a real model."""

import sys
from collections import Counter, OrderedDict
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.experts import TARGET_RATIO, TARGET_SHARE, optimum, serve, write_skewed
from nexamux.backends.device import Costs
from nexamux.memory.fit import working_bytes
from nexamux.memory.pager import SETTLED_STEPS
from nexamux.weights.tensor import TensorType
from tests.memory import test_properties
from tests.memory.strict_device import StrictProgram
from tests.memory.strict_experts import MixedDevice, MixedProgram, MixedRunner, Router
from tests.memory.test_properties import UNIT, random_costs, random_traffic, short_contexts  # noqa: F401
from tests.memory.world import World, speed
from tests.model_files import FAMILIES

EXPERT, LAYER, SCRATCH, KV = 1000, 2000, 500, 8


def random_mixture(rng):
    costs = random_costs(rng)
    counts = [rng.choice([1, 4, 9]), *rng.choices([0, 3, 9], k=len(costs.unit_bytes) - 2)]
    rng.shuffle(counts)
    costs = replace(costs, expert_bytes=tuple(count and UNIT * rng.randint(5, 15) for count in counts))
    return MixedProgram(
        costs, counts, used := rng.randint(1, 3), Router(counts, used, seed=rng.getrandbits(9))
    )


def random_world(rng, devices, *_, **__):
    programs = [random_mixture(rng) for _ in range(rng.randint(1, 2))]
    programs += [StrictProgram(random_costs(rng))] * rng.randint(0, 1)
    least = max(working_bytes(each.costs) + each.costs.kv_block_bytes for each in programs)
    budgets = [least + UNIT * rng.choice([0, 60, 600, 3000 // devices**2]) for _ in range(devices)]
    speeds = [speed(10 ** rng.uniform(8, 11), 10 ** rng.uniform(8, 11)) for _ in budgets]
    return CheckedWorld(list(map(MixedDevice, budgets)), UNIT * rng.choice([0, 5000]), programs, speeds)


class CheckedWorld(World):
    def check_accounts(self):
        super().check_accounts()
        for part in (part for model in self.models for part in model.parts):
            assert part.resident_bytes == part.bytes_of(part.resident)
            if part.expert_bytes:
                experts = set(filter(part.is_expert, part.resident))
                assert experts == set(np.flatnonzero(part.experts.resident.flags).tolist())
                assert part.resident_expert_bytes == part.bytes_of(experts)
        for device in self.devices:
            self.events += device.calls
            device.calls.clear()


@pytest.mark.parametrize("faults", [False, True])
def test_never_over_budget_every_chosen_expert_run_once_nothing_leaked(monkeypatch, short_contexts, faults):  # noqa: F811
    monkeypatch.setattr(test_properties, "random_world", random_world)
    events = sum((random_traffic(seed, 1 + seed % 2, faults) for seed in range(3)), Counter())
    assert events["run_experts"] > events["route"] > 500
    assert events["shrunk"] if faults else events["failed"] == events["homeless"] == 0


class Scene:
    """A mixture of experts, and a dense model, in room for the first's layers and so many of its experts."""

    def __init__(self, experts_held, layers=4, count=32, used=4, skew=1.0, dense_bytes=40_000, host_budget=0):
        self.router, counts = Router([count] * layers, used, skew), [count] * layers
        costs = Costs((LAYER,) * (layers + 1), KV, SCRATCH, 270, 32, expert_bytes=(EXPERT,) * layers)
        dense = StrictProgram(Costs((dense_bytes // 5,) * 5, KV, SCRATCH, 270, 32))
        budget = SCRATCH + sum(costs.unit_bytes) + experts_held * EXPERT + EXPERT - 1  # the rest is for KV
        self.device = MixedDevice(budget)
        self.world = CheckedWorld(
            [self.device], host_budget, [MixedProgram(costs, counts, used, self.router), dense]
        )
        self.model, self.dense = self.world.models
        [self.tenant] = self.model.parts
        self._requests = 0

    def serve(self, tokens, prompt=1, model=None):
        """Returns how many experts that paged in, counting other units as their worth in experts."""
        model, self._requests = model or self.model, self._requests + 1
        before = model.paged_in_bytes
        self.world.submit(model, [self._requests] * prompt, tokens)
        self.world.drain()
        self.world.memory.kv.forget(model)
        return (model.paged_in_bytes - before) / EXPERT

    def share_held(self, best):
        """Of the `best` most popular experts of each layer."""
        ranked = zip(self.tenant.expert_units, map(np.argsort, self.router.weights), strict=True)
        return np.mean([units[e] in self.tenant.resident for units, order in ranked for e in order[-best:]])

    def preload(self):
        self.world.memory.select(self.model, ())
        while not self.world.memory.preload(self.model, 0):
            pass


def lru_misses(choices, capacity):
    held, misses = OrderedDict(), 0
    for choice in choices:
        misses += held.pop(choice, True)
        held[choice] = False
        if len(held) > capacity:
            held.popitem(last=False)
    return misses


def test_popular_experts_stay():
    scene = Scene(50)
    misses = scene.serve(300)
    assert scene.share_held(5) == 1
    assert misses < 0.85 * lru_misses(scene.router.choices, 50)
    assert misses < 1.7 * optimum(scene.router.choices, lambda _: 1, 50)


def test_the_experts_that_stay_follow_a_shift_in_popularity():
    scene = Scene(50)
    scene.serve(200)
    before = scene.serve(100)
    scene.router.weights = [weights[::-1] for weights in scene.router.weights]
    assert scene.share_held(5) < 0.7
    scene.serve(200)
    assert scene.share_held(5) == 1
    assert scene.serve(100) < 1.15 * before


def test_a_long_prompt_that_touches_every_expert_leaves_the_popular_ones():
    scene = Scene(50)
    scene.serve(150)
    skewed, scene.router.weights = scene.router.weights, [np.ones(32)] * 4
    scene.serve(1, prompt=3000)
    scene.router.weights = skewed
    assert scene.share_held(5) == 1


@pytest.mark.parametrize("skew", [0, 1])
def test_steps_that_need_every_expert_still_find_most_of_the_room_useful(skew):
    """LRU would miss every time."""
    scene = Scene(64, skew=skew)
    scene.serve(1, prompt=600)
    scene.router.choices.clear()
    misses = scene.serve(1, prompt=3000)
    steps = scene.router.choices.count((0, int(scene.router.weights[0].argmax())))
    assert steps > 10 and len(scene.router.choices) > 0.97 * 128 * steps
    assert misses / steps <= 128 - 0.8 * 64


def test_missing_experts_run_together_where_there_is_room_and_else_one_by_one():
    scene = Scene(60)
    scene.serve(50)
    assert scene.device.calls["run_experts"] <= 2 * scene.device.calls["route"] == 2 * 4 * 50
    scene = Scene(1)
    scene.serve(5, prompt=20)
    assert scene.device.calls["run_experts"] == len(scene.router.choices)
    assert scene.tenant.resident.issuperset(range(5))  # which every token needs


def test_it_runs_in_room_for_one_layer_and_one_expert():
    scene = Scene(1 - 4 * LAYER // EXPERT)
    assert scene.device.budget_bytes < working_bytes(scene.tenant.costs) + EXPERT
    scene.serve(20, prompt=20)
    assert [(each.model, each.reason[:8]) for each in scene.world.memory.history.evictions] == [
        ("m0", "streamed")
    ]


def test_a_model_that_fits_soon_stops_routing():
    scene = Scene(128)
    assert scene.serve(1) < 128 / 2  # its first token waits for little more than it needs
    scene.serve(3)
    scene.device.calls.clear()
    assert scene.serve(10) == 0
    assert scene.device.calls == {"run": 10}
    assert scene.model.resident_bytes == scene.model.weight_bytes == 128 * EXPERT + 5 * LAYER


def test_experts_that_no_token_chose_displace_another_model_only_after_a_long_turn():
    scene = Scene(128, skew=9)
    scene.serve(1, model=scene.dense)
    scene.serve(SETTLED_STEPS)
    assert scene.dense.resident_bytes == scene.dense.weight_bytes
    scene.serve(4)
    assert scene.model.resident_bytes == scene.model.weight_bytes


def test_another_model_takes_the_coldest_experts_and_only_then_the_layers():
    scene = Scene(80)
    scene.serve(200)
    scene.serve(1, model=scene.dense)
    assert scene.tenant.resident_expert_bytes == 40 * EXPERT
    assert scene.share_held(4) == 1 and scene.tenant.resident.issuperset(range(5))
    scene = Scene(36)
    scene.serve(20)
    scene.serve(1, model=scene.dense)
    assert (scene.tenant.resident_expert_bytes, scene.tenant.resident_bytes) == (0, 3 * LAYER)


def test_a_model_that_was_never_routed_gives_way_evenly():
    scene = Scene(128)
    scene.preload()
    assert scene.model.resident_bytes == scene.model.weight_bytes
    scene.serve(1, model=scene.dense)
    assert scene.tenant.experts.resident.counts == [22] * 4


def test_a_layer_that_is_whole_does_not_keep_experts_that_have_gone_cold():
    scene = Scene(50, layers=2, skew=0)
    scene.router.weights[1] = np.arange(1.0, 33) ** -9
    scene.serve(1, prompt=250)
    assert not scene.tenant.lacks_experts(0)
    scene.router.weights = [np.arange(1.0, 33) ** -9, np.arange(1.0, 33) ** -1.5]
    scene.serve(300)
    assert scene.tenant.experts.resident.counts[0] < 25


def test_another_models_larger_scratch_is_given_up_before_a_step_and_not_during_it():
    scene = Scene(50)
    scene.dense.parts[0].costs = replace(scene.dense.parts[0].costs, scratch_bytes=8 * EXPERT)
    scene.serve(1, model=scene.dense)
    scene.serve(1, prompt=30)
    assert scene.device.scratch == SCRATCH


def test_a_preload_brings_back_the_popular_experts():
    scene = Scene(50)
    scene.serve(200)
    scene.world.unload(scene.model, "asked")
    assert not scene.device.allocated
    scene.preload()
    assert scene.share_held(5) == 1 and scene.tenant.resident_expert_bytes == 50 * EXPERT


def test_a_pinned_model_loses_no_expert_and_leaves_the_rest_to_others():
    scene = Scene(128 + 20)
    scene.world.pin(scene.model)
    scene.preload()
    scene.serve(3, model=scene.dense)
    assert scene.serve(3) == 0 and not scene.device.calls["route"]


def test_a_model_that_fits_on_another_machine_is_never_routed():
    scene = Scene(128)
    scene.serve(1, model=scene.dense)
    scene.tenant.pager.remote = True
    scene.serve(2)
    assert scene.model.resident_bytes == scene.model.weight_bytes and not scene.device.calls["route"]


def test_the_pinned_tier_comes_to_hold_the_next_most_popular(monkeypatch):
    staged = set()
    tier = {"staging_bytes": lambda _: EXPERT, "stage": staged.add, "unstage": staged.remove}
    for name, method in {**tier, "is_staged": staged.__contains__}.items():
        monkeypatch.setattr(MixedRunner, name, staticmethod(method), raising=False)
    scene = Scene(20, host_budget=20 * EXPERT)
    scene.serve(30)
    scene.router.weights = [1 / (33 - 1 / weights) for weights in scene.router.weights]
    scene.serve(250)
    units = zip(scene.tenant.expert_units, scene.router.weights, strict=True)
    ranks = {unit: 1 / weight for each, weights in units for unit, weight in zip(each, weights, strict=True)}
    assert len(staged) == 20 and np.median([ranks[unit] for unit in staged]) < 10  # of 32
    assert len(staged & scene.tenant.resident) <= 5  # such a copy serves no miss
    scene.world.unload(scene.model, "asked")
    assert not staged


def test_a_long_reply_is_one_entry_of_the_history_though_its_kv_grows():
    scene = Scene(30)
    scene.tenant.costs = replace(scene.tenant.costs, kv_block_bytes=EXPERT)
    scene.tenant.runner.costs = replace(scene.tenant.runner.costs, kv_block_bytes=EXPERT)
    scene.serve(200)
    history = scene.world.memory.history
    assert len(history.evictions) == len(history.page_ins) == 1


def test_the_work_of_a_step_does_not_follow_the_number_of_experts():
    def lines_run(count):
        scene, lines = Scene(count // 4, layers=6, count=count, skew=0), 0
        scene.serve(2, prompt=count // 8)

        def trace(frame, *_):
            nonlocal lines
            lines += 1
            return trace if "nexamux/" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            scene.serve(10)
        finally:
            sys.settrace(None)
        return lines

    assert lines_run(512) < 1.2 * lines_run(64)


def test_in_two_fifths_of_its_size_a_real_model_pages_in_a_third_of_what_whole_layers_would(
    tmp_path, backend
):
    """A token uses a quarter of the experts, so fetching them afresh each time would not do."""
    shape = replace(FAMILIES["qwen3moe"], layers=5, hidden=128, experts=32, experts_used=8, expert_ffn=256)
    path = write_skewed(tmp_path / "skewed.gguf", shape, TensorType.Q8_0, 1.0)
    size = path.stat().st_size
    tight, smallest, roomy = (
        serve(path, backend, int(share * size), 1, 20, tokens)
        for share, tokens in [(TARGET_SHARE, 40), (0.2, 6), (2, 40)]
    )
    assert tight.optimal_bytes <= tight.paged_bytes <= TARGET_RATIO * tight.whole_layer_bytes
    assert tight.paged_bytes <= TARGET_RATIO * 40 * (1 - TARGET_SHARE) * size  # however finely they were cut
    assert tight.replies == roomy.replies and smallest.replies[0] == roomy.replies[0][:6]
    assert len(set(roomy.replies[0])) > 10
