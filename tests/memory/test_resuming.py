"""What windows and states cost, and where conversations resume from them."""

import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexamux.backends.device import Costs
from nexamux.backends.program import Store
from nexamux.memory.fit import Footprint
from tests.memory.strict_device import StrictDevice, StrictProgram
from tests.memory.world import World

KV, WINDOW, STATE = Store
MIXES = [(KV, STATE), (STATE, STATE), (KV, WINDOW), (WINDOW, WINDOW), (WINDOW, STATE)]
WORKING = 200  # scratch, and a slot
WHOLE = 1100  # scratch, and all the weights


def world_with(stores, budget=100_000, host_budget=0, models=1):
    """Ten units of 100 bytes, blocks of 10, a window of 64 tokens and states of 50."""
    kv, window, state = (size * (store in stores) for store, size in zip(Store, (10, 10, 50), strict=True))
    costs = Costs((100,) * 10, kv, 100, 270, 32, window, state)
    layers = [stores[0]] * 5 + [stores[1]] * 4
    return World(
        [StrictDevice(budget)], host_budget, [StrictProgram(costs, stores=layers, window=64)] * models
    )


def text(seed, length):
    return random.Random(seed).choices(range(3, 100), k=length)


def ask(world, prompt, reply_tokens=40, model=0, opening=0):
    sequence = world.submit(world.models[model], prompt, reply_tokens)
    sequence.opening_tokens = opening
    while world.advance():
        world.check_accounts()
    return sequence


def squeeze(world):
    """Leaves only what is worth spilling, with no room to spare on the host."""
    [pager], host = world.memory.pagers, world.memory.host
    budget, host.budget_bytes = host.budget_bytes, host.used_bytes
    world.memory.kv.vacate(pager, sys.maxsize, 0)
    host.budget_bytes = budget


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(
    st.tuples(*[st.sampled_from([0, 3, 10])] * 3, st.sampled_from([0, 1, 32, 33, 100])), st.integers(0, 200)
)
def test_the_longest_sequence_that_fits_is_the_last_whose_bytes_do(sizes, room):
    footprint = Footprint(*sizes)
    if (tokens := footprint.tokens_in(room)) == sys.maxsize:
        assert footprint.bytes_for(10**9) <= room
    else:
        assert footprint.bytes_for(tokens) <= room < footprint.bytes_for(tokens + 1)


@pytest.mark.parametrize("stores", MIXES)
def test_a_sequence_runs_in_its_footprint_and_no_checkpoint_holds_it_up(stores):
    world = world_with(stores)
    least = WORKING + world.memory.kv.shelf(world.models[0]).footprints[0].bytes_for(640)
    assert least == WORKING + 200 * (KV in stores) + 30 * (WINDOW in stores) + 50 * (STATE in stores)
    world = world_with(stores, least)
    first = ask(world, text(0, 590), 10)
    assert ask(world, first.tokens + text(1, 30), 10).resumed == 599
    assert world_with(stores, least - 1).models[0].held_tokens() < 640 <= world.models[0].held_tokens()


def test_a_long_prompt_costs_a_window_and_a_step_and_takes_no_more_steps():
    steps = []
    for stores in ((KV, KV), (WINDOW, WINDOW)):
        world = world_with(stores, WHOLE + (120 if WINDOW in stores else 1000))
        ask(world, text(0, 2000), 1)
        steps.append(world.events["steps"])
        assert not world.memory.pagers[0].evicted_bytes
    assert steps[0] == steps[1]


@pytest.mark.parametrize("stores", MIXES)
def test_a_conversation_resumes_after_its_reply_and_before_the_end_of_its_prompt(stores):
    world = world_with(stores)
    first = ask(world, text(0, 300), 200)
    squeeze(world)
    assert ask(world, first.tokens[:300]).resumed == 288  # regenerated
    assert ask(world, first.tokens[:296] + text(1, 100)).resumed == 288  # its reasoning was dropped
    squeeze(world)
    second = ask(world, first.tokens + text(2, 20))
    assert second.resumed == 499  # the last token was never fed
    assert ask(world, second.tokens[:520]).resumed == 512


@pytest.mark.parametrize("stores", MIXES)
def test_a_reply_that_is_cut_short_resumes_near_its_end(stores):
    world = world_with(stores)
    first = world.submit(world.models[0], text(0, 100), 500)
    while len(first.tokens) < 310:
        world.advance()
    world.end(first)
    squeeze(world)
    assert ask(world, first.tokens[:305] + text(1, 20)).resumed in (288, 305)


@pytest.mark.parametrize("stores", MIXES)
@pytest.mark.parametrize("opening", [0, 330])
def test_a_system_prompt_serves_other_conversations_however_long_the_first_goes_on(stores, opening):
    world, resumed = world_with(stores), []
    for seed in range(1, 4):
        talk = ask(world, text(0, 330) + text(seed, 200), 5, opening=opening)
        resumed.append(talk.resumed)
        for turn in range(2):
            talk = ask(world, talk.tokens + text(turn, 100), 5, opening=opening)
        squeeze(world)
    assert resumed == [0, 320 if opening else 0, 320]


@pytest.mark.parametrize("stores", MIXES)
def test_requests_that_arrive_together_read_what_they_share_once(stores):
    world = world_with(stores)
    prompts = [text(0, 500) + text(seed, 100) for seed in (1, 1, 2, 3)]
    sequences = [world.submit(world.models[0], prompt, 5) for prompt in prompts]
    world.drain()
    assert [sequence.resumed for sequence in sequences] == [0, 576, 480, 480]


def test_a_long_prompt_is_checkpointed_sparsely():
    world = world_with((KV, STATE))
    first = ask(world, text(0, 4000), 1)
    assert world.events["checkpoints"] == 4
    assert ask(world, first.tokens[:3500] + text(1, 9), 1).resumed > 3500 - 1024


@pytest.mark.parametrize("stores", [(STATE, STATE), (WINDOW, WINDOW)])
def test_earlier_turns_give_way_before_any_weights(stores):
    world = world_with(stores, 2100 + 250, models=2)
    ask(world, [1], 1, model=1)
    world.memory.kv.forget(world.models[1])
    talk = ask(world, text(0, 200), 5)
    for turn in range(8):
        talk = ask(world, talk.tokens[:-1] + text(turn, 100), 5)
        assert talk.resumed == talk.prompt_tokens - 100
    assert not world.memory.pagers[0].evicted_bytes


def test_states_beyond_a_quarter_of_the_memory_give_way_before_any_weights():
    world = world_with((STATE, STATE), 2800, models=2)
    for seed in range(40):
        ask(world, text(seed, 50), 1)
    assert world.models[0].parts[0].kv_bytes <= 2800 // 2
    ask(world, [1], 1, model=1)
    assert world.models[0].parts[0].kv_bytes <= 2800 // 4
    assert world.models[0].resident_bytes >= 900


@pytest.mark.parametrize("length", [100, 250, 700, 1000])
def test_checkpoints_cost_a_streamed_model_no_pass(length):
    steps = []
    for stores in ((KV, KV), (KV, STATE)):
        world = world_with(stores, 900, 10_000)
        ask(world, text(9, 500), 1)  # by which the size of a chunk settles
        world.events.clear()
        first = ask(world, text(0, length), 1)
        steps.append(world.events["steps"])
    assert steps[0] == steps[1]
    assert ask(world, first.tokens[: length - 4] + text(1, 9), 1).resumed > length - 200


@pytest.mark.parametrize("stores", [(KV, KV), (KV, STATE)])
def test_short_requests_with_one_opening_leave_only_so_many_endings_to_search(stores):
    world = world_with(stores)
    talks = [ask(world, text(0, 32) + [token] * 9, 2) for token in range(40)]
    shelf = world.memory.kv.shelf(world.models[0])
    for index in filter(None, (shelf.kv, shelf.states)):
        assert list(map(len, index.partial.values())) == [32]
    assert [ask(world, talks[at].tokens, 1).resumed for at in (39, 0)] == [42, 32]


def test_a_model_with_no_kv_remembers_only_so_much(monkeypatch):
    monkeypatch.setattr("nexamux.memory.blocks._MOST_WEIGHTLESS", 10)
    world = world_with((STATE, STATE))
    talks = [ask(world, text(seed, 128), 1) for seed in range(5)]
    assert len(world.memory.kv.shelf(world.models[0]).kv.full) == 10
    assert [ask(world, talks[at].tokens, 1).resumed for at in (4, 0)] == [128, 0]


def test_a_paused_reply_never_resumes_on_an_earlier_reply_that_it_did_not_begin_from():
    world = world_with((KV, STATE))
    first = ask(world, text(0, 100), 100)
    squeeze(world)
    second = world.submit(world.models[0], first.tokens[:195] + text(1, 20), 20)
    while len(second.tokens) < 220:
        world.advance()
    world.memory.kv.release(second)
    world.advance()
    assert (second.resumed, second.computed, second.origin.exact_tokens) == (64, 219, 215)
    world.drain()


@pytest.mark.parametrize("stores", [(KV, KV), *MIXES])
def test_nor_on_one_that_was_made_while_it_was_paused(stores):
    world = world_with(stores)
    [model], first = world.models, ask(world, text(0, 100), 100)
    world.memory.kv.forget(model)
    paused = world.submit(model, first.tokens + text(1, 5), 20)
    while len(paused.tokens) < 210:
        world.advance()
    paused.held = True
    world.memory.kv.release(paused)
    world.memory.kv.forget(model)
    assert ask(world, first.tokens[:100], 100).tokens == first.tokens
    paused.held = False
    world.advance()
    assert 64 <= paused.computed <= 100
    world.drain()
