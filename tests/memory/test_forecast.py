import gc
import pickle
import weakref
from itertools import islice
from random import Random

import pytest

from benchmarks.paging import TARGETS, furthest_ahead, least_recent, paged_in, simulate
from benchmarks.traces import RANDOM, shifting, uniform, zipf
from nexamux.memory.forecast import Forecast

LRU = "least recently used"
FORECAST = "expected back last"


def after(calls):
    forecast = Forecast()
    for model in calls:
        forecast.record(model)
    return forecast


def test_without_evidence_the_least_recent_gives_way():
    assert after("abac").eviction_order("abc") == (list("bac"), LRU)


@pytest.mark.parametrize("rounds", [1, 20])
def test_models_never_recorded_give_way_before_all(rounds):
    order, _ = after("abcd" * rounds).eviction_order("adz")
    assert order[0] == "z"
    assert sorted(order) == list("adz")


def test_in_a_cycle_the_model_just_used_gives_way():
    assert after("abcd" * 20).eviction_order("abc") == (list("cba"), FORECAST)


def test_the_rounds_of_a_loop_are_told_apart():
    script = "abcabcabcde"
    assert after(script * 20 + "abc").eviction_order("abde")[0] == list("edba")
    assert after(script * 20 + "abcabcabc").eviction_order("abde")[0] == list("baed")


def test_staying_with_a_model_changes_nothing():
    rng = Random(0)
    stuttering = [model for model in "abcd" * 20 for _ in range(rng.randint(1, 30))]
    assert pickle.dumps(after(stuttering)) == pickle.dumps(after("abcd" * 20))


def test_a_model_that_leaves_the_cycle_comes_to_give_way_first():
    assert after("abcde" * 20 + "abcd" * 2).eviction_order("abce") == (list("ecba"), FORECAST)


def test_lru_returns_when_the_pattern_ends():
    calls = [0, 1, 2, 3, 4, 5] * 50
    assert after(calls).eviction_order(range(6))[1] == FORECAST
    assert after([*calls, *islice(shifting(Random(0), 6), 3000)]).eviction_order(range(6))[1] == LRU


def test_a_forgotten_model_is_released_and_the_rest_carry_on():
    class Model:
        pass

    models = [Model() for _ in range(4)]
    forecast = after(models * 20)
    gone = weakref.ref(models[-1])
    forecast.forget(models.pop())
    forecast.forget("never recorded")
    gc.collect()
    assert gone() is None
    for model in models * 5:
        forecast.record(model)
    assert forecast.eviction_order(models[:2]) == ([models[1], models[0]], FORECAST)


def test_memory_does_not_grow_with_traffic():
    short, long = (len(pickle.dumps(after(islice(uniform(Random(0), 8), n)))) for n in (500, 4000))
    assert long < short * 1.2


def test_the_simulator_counts_a_cycle_as_by_hand():
    calls, sizes = [0, 1, 2] * 2, [10, 10, 10]
    assert paged_in(calls, furthest_ahead(calls, 3), sizes, 25) == 30 + 5
    assert paged_in(calls, least_recent(calls, 3), sizes, 25) == 30 + 15
    assert paged_in(calls, least_recent(calls, 3), sizes, 25, whole=True) == 60


@pytest.mark.parametrize("traffic", [*TARGETS, *RANDOM], ids=lambda traffic: traffic.__name__)
def test_bytes_paged_in_meet_the_target(traffic):
    for run in simulate(traffic, seed=500, most_models=8, requests=2000):
        assert run.forecast >= 1
        assert run.meets_target(traffic), run


def test_steady_favorites_are_kept_better_than_by_lru():
    assert all(run.forecast < run.partial_lru * 0.95 for run in simulate(zipf, seed=501))
