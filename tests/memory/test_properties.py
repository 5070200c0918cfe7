"""Scheduler, placer, pagers and KV store under random arrivals, cancellations, pins, budgets and faults."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import pytest

from nexamux.backends.device import Costs
from nexamux.backends.program import Store
from nexamux.memory.fit import working_bytes
from tests.memory.strict_device import StrictDevice, StrictProgram
from tests.memory.world import World, speed, world_of

UNIT = 10_000  # of the random sizes, so that rounding to pages counts for little


def random_costs(rng):
    units = tuple(UNIT * rng.randint(20, 100) for _ in range(rng.randint(2, 12)))
    tokens, outputs = rng.choice([(1, 1), (10, 2), (60, 8), (270, 32)])
    layers = len(units) - 1
    return Costs(
        units, UNIT * rng.randint(5, 40) // layers * layers, UNIT * rng.randint(10, 80), tokens, outputs
    )


def random_hybrid(rng):
    """Its layers keep KV, windows and states in any mix."""
    costs = random_costs(rng)
    stores = rng.choices(rng.sample(list(Store), rng.randint(1, 3)), k=len(costs.unit_bytes) - 1)
    kv, window, state = (
        stores.count(store) * UNIT * rng.randint(1, 20 if store is Store.STATE else 5) for store in Store
    )
    costs = replace(costs, kv_block_bytes=kv, window_block_bytes=window, state_bytes=state)
    return StrictProgram(costs, stores=stores, window=rng.choice([2, 32, 33, 70]))


def random_world(rng, devices, hybrid=False):
    programs = [
        random_hybrid(rng) if hybrid else StrictProgram(random_costs(rng)) for _ in range(rng.randint(1, 4))
    ]
    least = max(working_bytes(each.costs) + sum(map(each.block_bytes, Store)) for each in programs)
    budgets = [least + UNIT * rng.choice([0, 60, 300, 2000 // devices**2]) for _ in range(devices)]
    speeds = [speed(10 ** rng.uniform(8, 11), 10 ** rng.uniform(8, 11)) for _ in budgets]
    shares = [rng.randint(1, 3) for _ in budgets] if devices > 1 and rng.random() < 0.3 else ()
    return World(list(map(StrictDevice, budgets)), UNIT * rng.choice([0, 50, 5000]), programs, speeds, shares)


def random_traffic(seed, devices, faults=False, encoder=False, hybrid=False):
    rng = random.Random(seed)
    world = random_world(rng, devices, hybrid)
    if hybrid:
        world.guesses, world.most_flights = rng.random() < 0.5, rng.choice([0, 0, 2])
    if encoder:
        like = world.models[0].program
        world.add_encoder(replace(like.costs, unit_bytes=like.costs.unit_bytes[:-1], step_tokens=60))
    for _ in range(250):
        model, chance, sequences = rng.choice(world.models), rng.random(), world.scheduler.sequences
        context = min(200 * devices, model.most_tokens(shrunk=False))
        if chance < 0.16 and not (chance < 0.12 and context):
            world.land()
        if chance < 0.12 and len(sequences) >= 8:
            world.advance()
        elif chance < 0.12 and context:
            # Often a follow-up, a retry or a twin of something earlier, on this model or another.
            earlier = rng.choice([[], *(s.tokens for s in world.finished + sequences)])
            prompt = earlier[: rng.choice([None, rng.randint(0, 99)])] + rng.choices(
                range(3), k=rng.randint(1, 50)
            )
            prompt = prompt[: context - 1]
            reply_tokens = rng.randint(1, min(60, context - len(prompt)))
            call = object()
            for _ in range(rng.choice([1, 1, 3]) if hybrid else 1):
                sequence = world.submit(model, prompt, reply_tokens, scored=chance < 0.01)
                sequence.call, sequence.opening_tokens = call, 70
                sequence.keeps_kv &= not (hybrid and reply_tokens == 1)  # as a text to embed
        elif chance < 0.14 and sequences:
            world.end(rng.choice(sequences))
        elif chance < 0.15 and model not in world.scheduler.busy:
            rng.choice([world.unload, world.memory.forget])(model, "asked")
        elif chance < 0.16:
            world.pin(model, not model.pinned)
            if not model.held_tokens():
                world.pin(model, False)
        elif chance < 0.18 and sequences:
            rng.choice(sequences).held ^= True
        elif chance < 0.19:
            world.now += 1000
        elif chance < 0.21 and faults:
            device = rng.choice(world.devices)
            if chance < 0.193 and sum(not each.broken for each in world.devices) > 1:
                device.broken = True
            elif hybrid and chance < 0.203:
                device.hiccups += 1
            else:
                device.usable_bytes = max(
                    device.allocated, int(device.budget_bytes * rng.choice([0, 0.7, 1]))
                )
        elif sequences:
            world.advance()
        world.check_accounts()
    for sequence in world.scheduler.sequences:
        sequence.held = False
    world.drain()
    for model in world.models:
        world.memory.forget(model, "done")
    world.check_accounts()
    assert not any(device.allocated for device in world.devices)
    assert world.memory.host.used_bytes == 0
    return world.events


def test_never_over_budget_never_wrong_kv_everyone_served_nothing_leaked():
    events = sum((random_traffic(seed, 1) for seed in range(14)), Counter())
    assert min(events["paused"], events["reused"], events["restored"]) > 20
    assert events["failed"] == events["homeless"] == 0


@pytest.fixture
def short_contexts(monkeypatch):
    monkeypatch.setattr("nexamux.engine.placer.FIRST_CONTEXT", 32)
    monkeypatch.setattr("nexamux.engine.placer._REPLY_TOKENS", 4)


def test_the_same_holds_over_several_devices(short_contexts):
    events = sum((random_traffic(seed, 2 + seed % 2) for seed in range(14)), Counter())
    assert min(events[name] for name in ("split paused", "split reused", "split restored", "moved")) > 20
    assert events["moved in mid-reply"] > 0
    assert events["failed"] == events["homeless"] == 0


def test_the_same_holds_while_devices_shrink_and_fail(short_contexts):
    events = sum((random_traffic(seed, 1 + seed % 3, faults=True) for seed in range(24)), Counter())
    assert min(events["shrunk"], events["failed"], events["homeless"]) > 5


def test_the_same_holds_beside_an_encoder_whose_texts_are_never_cut(short_contexts):
    events = sum((random_traffic(seed, 1 + seed % 2, encoder=True) for seed in range(10)), Counter())
    assert events["embedded"] > 50 and events["split embedded"] > 0
    assert events["failed"] == events["homeless"] == 0


def test_the_same_holds_for_any_mix_of_stores_with_guesses_and_steps_under_way(short_contexts):
    events = sum((random_traffic(seed, 1, hybrid=True) for seed in range(10)), Counter())
    wanted = ("paused", "restored", "checkpoints", "shared a state", "rewound", "ran ahead", "inexact")
    assert min(events[name] for name in wanted) > 5
    assert events["exact"] > 2 * events["inexact"]
    assert events["failed"] == events["homeless"] == 0


def test_the_same_holds_for_any_mix_of_stores_over_devices_that_shrink_and_fail(short_contexts):
    events = sum(
        (random_traffic(seed, 1 + seed % 3, faults=True, hybrid=True) for seed in range(12)), Counter()
    )
    assert min(events[name] for name in ("split paused", "split checkpoints", "split abandoned a state")) > 0


def even_world(budget, host_budget=0, models=2):
    """Models of 1,000 bytes in ten units, with 100 of scratch and KV blocks of 10."""
    return world_of([budget], host_budget, [Costs((100,) * 10, 10, 100, 270, 32)] * models)


@pytest.mark.parametrize(("budget", "host_budget"), [(1320, 1000), (1500, 0)])
def test_a_conversation_outlives_its_weights(budget, host_budget):
    world = even_world(budget, host_budget)
    first, second = world.models
    conversation = world.submit(first, [1] * 600, 10)
    world.drain()
    world.submit(second, [1] * 600, 10)
    world.drain()
    assert not first.resident_bytes
    assert world.events["reused"] == 0  # the same tokens, but other weights
    world.submit(first, [*conversation.tokens, 2, 2], 1)
    world.drain()
    assert world.events["reused"] == 609


def test_twins_compute_their_prompt_once_and_a_cancelled_prefill_is_kept():
    world = even_world(5000)
    cancelled = world.submit(world.models[0], [1] * 2000, 1)
    while cancelled.computed < 500:
        world.advance()
    done = cancelled.computed
    world.end(cancelled)
    for _ in range(3):
        world.submit(world.models[0], [1] * 2000, 5)
    world.drain()
    assert world.events["reused"] >= done + 2 * (2000 - 32)


@pytest.mark.parametrize("budget", [2500, 9000])
def test_busy_models_keep_no_newcomer_waiting_over_a_second(budget):
    world = even_world(budget, models=3)
    *busy, newcomer = world.models
    busy[0].priority = 10
    for model in busy:
        world.submit(model, [1], 1500)
        world.submit(model, [2] * 2000, 1)
    for pause in range(12):
        for _ in range(pause):
            world.advance()
        arrived = world.now  # just after this step began
        world.advance()
        sequence = world.submit(newcomer, [pause], 1)
        while not sequence.kv_blocks:
            world.advance()
        assert world.now - arrived < 1
        while sequence not in world.finished:
            world.advance()


def test_models_that_do_not_fit_together_are_grouped_and_those_that_do_interleave():
    def switches(budget):
        world = even_world(budget)
        for model in world.models * 2:
            world.submit(model, [len(world.scheduler.sequences)], 100)
        order = []
        while world.scheduler.sequences:
            order += [work.sequence.model for work in world.advance().work[:1]]
        return sum(a is not b for a, b in pairwise(order))

    assert switches(1400) < 12
    assert switches(3000) > 150


def test_a_short_prompt_passes_long_ones():
    world = even_world(5000)
    long = [world.submit(world.models[0], [token] * 3000, 1) for token in (1, 3, 4)]
    for _ in range(4):
        world.advance()
    short = world.submit(world.models[0], [2] * 20, 3)
    while short not in world.finished:
        world.advance()
    assert sum(sequence.computed for sequence in long) < 1000


@pytest.mark.parametrize(
    ("budget", "prompts", "reply_tokens"),
    [
        (9000, [[1] * 10] * 40, 30),  # they fill every step
        (500, [[1] * 10] * 40, 20),  # or the budget
        (9000, [[1] * 2000] * 40, 1),  # or wait for the first
        (9000, [[token] * 100 for token in range(40)], 1),  # or are all shorter
    ],
)
def test_a_call_with_many_sequences_keeps_no_other_waiting(budget, prompts, reply_tokens):
    world = even_world(budget, models=1)
    many = world.submit_together(world.models[0], prompts, reply_tokens)
    while sum(sequence.computed for sequence in many) < 250 and not world.finished:
        world.advance()
    other = world.submit(world.models[0], [99] * 120, 3)
    while other not in world.finished:
        world.advance()
    assert len(world.finished) < 12
    world.drain()


def test_a_prompt_that_waits_for_room_is_not_looked_up_at_every_step_and_begins_when_there_is_some():
    world = even_world(100 + 100 + 10 * 10, models=1)
    [model], shelf = world.models, world.memory.kv.shelf(world.models[0])
    shelf.longest_prefix = Mock(wraps=shelf.longest_prefix)
    running, waiting = world.submit(model, [1] * 100, 100), world.submit(model, [2] * 250, 1)
    while running not in world.finished:
        world.advance()
    assert shelf.longest_prefix.call_count < 10
    assert world.advance().admitted is waiting


def test_later_calls_do_not_starve_one_with_many_sequences():
    world = even_world(9000, models=1)
    many = world.submit_together(world.models[0], [[1]] * 3, 3)
    for _ in range(100):
        while len(world.scheduler.sequences) < 40:
            world.submit(world.models[0], [2], 100)
        world.advance()
    assert world.finished == many


@pytest.mark.parametrize(("expert_bytes", "others", "chunk"), [(0, 0, 40), (1, 0, 160), (1, 1, 10)])
def test_a_slow_prompt_that_is_alone_is_read_in_chunks_that_pay_for_unpacking(expert_bytes, others, chunk):
    world = even_world(9000)
    world.models[0].parts[0].expert_bytes = expert_bytes
    for model in world.models[: 1 + others]:
        sequence = world.submit(model, [1] * 1000, 1)
        sequence.parked = False
        world.memory.select(model, ())
        world.memory.kv.admit(model, sequence, 0)
    world.scheduler.record(world.scheduler.plan_for(world.models[0]), seconds=100, paging_seconds=0)
    assert [work.count for work in world.scheduler.plan_for(world.models[0]).work] == [chunk]


def test_sequences_that_share_a_prefix_are_charged_for_it_once():
    world = even_world(100 + 100 + 120 * 10)  # 120 blocks, of which the prefix takes 100
    for token in range(4):
        world.submit(world.models[0], [9] * 3200 + [token], 40)
    batches = []
    while world.scheduler.sequences:
        batches.append(len(world.advance().work))
    assert batches.count(4) > 30


def test_a_reply_from_before_a_pin_is_not_starved_by_the_pinned_model():
    world = even_world(1400)
    old, pinned = world.models
    reply = world.submit(old, [1] * 900, 50)
    world.pin(pinned)
    for _ in range(500):
        if len(world.scheduler.sequences) < 4:
            world.submit(pinned, [2], 3)
        world.advance()
    assert reply in world.finished


def test_a_stream_keeps_its_turn_among_short_requests_for_other_models():
    world = even_world(9000, models=3)
    stream = world.submit(world.models[0], [1], 1000)
    for _ in range(400):
        for model in set(world.models) - world.scheduler.busy:
            world.submit(model, [2], 1)
        world.advance()
    assert len(stream.tokens) > 60


def test_pins_and_priorities_decide_who_gives_way():
    world = even_world(3300, models=4)
    pinned, favoured, plain, last = world.models
    world.pin(pinned)
    favoured.priority = 1
    for model in world.models:
        world.submit(model, [1], 1)
        world.drain()
    assert [model.resident_bytes for model in (pinned, favoured, last)] == [1000] * 3
    assert plain.resident_bytes < 300
    assert "lower priority" in world.memory.history.evictions[-1].reason


def test_a_held_sequence_takes_no_step_and_keeps_no_room_from_a_younger_one():
    world = even_world(100 + 100 + 10 * 10)
    held = world.submit(world.models[0], [1] * 250, 20)
    while held.computed < 250:
        world.advance()
    held.held = True
    assert world.advance() is None
    younger = world.submit(world.models[1], [2] * 250, 20)
    while world.advance():
        pass
    assert (world.finished, len(held.tokens)) == ([younger], 251)


def two_devices(first_budget=1_700_000):
    """A fast device that holds the model whole beside 2,048 tokens, and a slow and roomy one."""
    costs = Costs((100_000,) * 10, 9_000, 100_000, 270, 32)
    world = world_of([first_budget, 10**7], 10**7, [costs], [speed(1e9, 1e7), speed(1e8, 1e9)])
    return world, world.models[0]


def test_a_model_with_kv_stays_where_it_is_until_a_sequence_does_not_fit():
    world, model = two_devices()
    talk = world.submit(model, [1] * 100, 5)
    world.drain()
    assert model.ranges == ((0, 0, 9),)
    assert not world.devices[1].allocated
    talk = world.submit(model, talk.tokens + [2] * 3500, 5)  # on its own, this would be split
    world.drain()
    assert (model.ranges, world.events["reused"]) == (((0, 0, 9),), 104)

    running = world.submit(model, [3], 30)
    world.advance()
    long = world.submit(model, [4] * 6000, 5)
    while running not in world.finished:
        world.advance()
        assert (len(model.ranges), long.computed) == (1, 0)
    world.drain()
    assert len(model.ranges) == 2
    assert len(long.tokens) == 6005


def test_a_split_lapses_once_nothing_has_needed_it_for_ten_minutes():
    world, model = two_devices()
    world.submit(model, [1] * 6000, 1)
    world.drain()
    counts = []
    for minute in range(4):
        world.now += 250
        world.submit(model, [minute], 1)
        world.drain()
        counts.append(len(model.ranges))
    assert counts == [2, 2, 1, 1]
