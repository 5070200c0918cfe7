"""The scheduler, pager and KV store under random arrivals, cancellations, pins and budgets."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from nexamux.backends.device import Costs
from nexamux.engine.scheduler import Progress, Scheduler
from nexamux.engine.stepper import admit, run_step
from nexamux.memory.fit import tokens_that_fit, working_bytes
from nexamux.memory.pager import Pager
from tests.memory.strict_device import StrictDevice, digest


class World:
    """The engine's loop, with a clock that gives every token 4 ms."""

    def __init__(self, budget, host_budget, costs):
        self.device = StrictDevice(budget)
        self.pager = Pager(self.device, host_budget)
        self.scheduler = Scheduler(budget, self.pager.kv)
        self.models = [self.device.tenant(f"m{index}", each) for index, each in enumerate(costs)]
        self.final_length, self.finished, self.events, self.now = {}, [], Counter(), 0.0

    def submit(self, model, prompt, reply_tokens, scored=False):
        sequence = Progress(
            list(prompt), len(prompt), model=model, first_output=0 if scored else len(prompt) - 1
        )
        self.final_length[sequence] = len(prompt) + reply_tokens
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.pager.kv.release(sequence)
        self.scheduler.remove(sequence)
        self.finished.append(sequence)

    def advance(self):
        pager, plan = self.pager, self.scheduler.plan(self.pager.pinned_bytes)
        assert self.scheduler.sequences[0] not in plan.paused
        for sequence in plan.paused:
            pager.kv.release(sequence)
            self.events["paused"] += 1
        pager.select((plan.admitted or plan.work[0].sequence).model, self.scheduler.busy)
        if plan.admitted:
            spilled = plan.admitted.model.spilled_bytes
            admit(pager, plan.admitted)
            self.events["reused"] += plan.admitted.computed
            self.events["restored"] += plan.admitted.model.spilled_bytes < spilled
            return plan
        rows = run_step(pager, plan, list)
        self.now += (seconds := 0.01 + 0.004 * sum(work.count for work in plan.work))
        self.scheduler.record(plan, seconds, 0)
        for work, logits in zip(plan.work, rows, strict=True):
            self.take(work.sequence, work.count, logits)
        return plan

    def take(self, sequence, count, logits):
        sequence.computed += count
        for row in logits:
            sequence.first_output += 1
            assert row == digest(sequence.tokens[: sequence.first_output])
            if sequence.first_output == len(sequence.tokens):
                sequence.tokens.append(int(row % 3))
        self.pager.kv.share(sequence)
        if len(sequence.tokens) == self.final_length[sequence]:
            self.end(sequence)

    def drain(self):
        for _ in range(100_000):
            if not self.scheduler.sequences:
                return
            self.advance()
        pytest.fail("some sequences were never served")

    def check_accounts(self):
        pager = self.pager
        held = sum(model.bytes_of(model.resident) + model.kv_bytes for model in self.models)
        assert pager.ledger.used_bytes == held + pager.scratch_bytes == self.device.allocated
        assert (
            pager.host.used_bytes
            == sum(model.spilled_bytes for model in self.models)
            <= pager.host.budget_bytes
        )
        in_use = {block for sequence in self.scheduler.sequences for block in sequence.kv_blocks}
        assert pager.kv.busy_bytes == sum(block.size for block in in_use)


def random_costs(rng):
    units = tuple(rng.randint(20, 100) for _ in range(rng.randint(2, 12)))
    tokens, outputs = rng.choice([(1, 1), (10, 2), (60, 8), (270, 32)])
    return Costs(units, rng.randint(5, 40), rng.randint(10, 80), tokens, outputs)


def random_traffic(seed):
    rng = random.Random(seed)
    costs = [random_costs(rng) for _ in range(rng.randint(1, 4))]
    budget = max(working_bytes(each) + each.kv_block_bytes for each in costs) + rng.choice([0, 60, 300, 2000])
    world = World(budget, rng.choice([0, 50, 5000]), costs)
    pager = world.pager
    for _ in range(250):
        model, chance = rng.choice(world.models), rng.random()
        context = min(200, tokens_that_fit(model.costs, budget, pager.pinned_bytes, model.pinned))
        if chance < 0.12 and context:
            # Often a follow-up, a retry or a twin of something earlier, on this model or another.
            earlier = rng.choice([[], *(s.tokens for s in world.finished + world.scheduler.sequences)])
            prompt = earlier[: rng.choice([None, rng.randint(0, 99)])] + rng.choices(
                range(3), k=rng.randint(1, 50)
            )
            prompt = prompt[: context - 1]
            world.submit(model, prompt, rng.randint(1, min(60, context - len(prompt))), scored=chance < 0.01)
        elif chance < 0.14 and world.scheduler.sequences:
            world.end(rng.choice(world.scheduler.sequences))
        elif chance < 0.15 and model not in world.scheduler.busy:
            rng.choice([pager.unload, pager.forget])(model, "asked")
        elif chance < 0.16:
            pins = pager.pinned_bytes + model.weight_bytes * (-1 if model.pinned else 1)
            if model.pinned or tokens_that_fit(model.costs, budget, pins, pinned=True):
                model.pinned, pager.pinned_bytes = not model.pinned, pins
        elif world.scheduler.sequences:
            world.advance()
        world.check_accounts()
    world.drain()
    for model in world.models:
        pager.forget(model, "done")
    assert (world.device.allocated, pager.ledger.used_bytes, pager.host.used_bytes) == (0, 0, 0)
    return world.events


def test_never_over_budget_never_wrong_kv_everyone_served_nothing_leaked():
    events = sum(map(random_traffic, range(60)), Counter())
    assert min(events["paused"], events["reused"], events["restored"]) > 20


def even_world(budget, host_budget=0, models=2):
    """Models of 1,000 bytes in ten units, with 100 of scratch and KV blocks of 10."""
    return World(budget, host_budget, [Costs((100,) * 10, 10, 100, 270, 32)] * models)


@pytest.mark.parametrize(("budget", "host_budget"), [(1320, 1000), (1500, 0)])
def test_a_conversation_outlives_its_weights(budget, host_budget):
    world = even_world(budget, host_budget)
    first, second = world.models
    conversation = world.submit(first, [1] * 600, 10)
    world.drain()
    world.submit(second, [1] * 600, 10)
    world.drain()
    assert not first.resident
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
    pinned.pinned, world.pager.pinned_bytes = True, 1000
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
    pinned.pinned, world.pager.pinned_bytes, favoured.priority = True, 1000, 1
    for model in world.models:
        world.submit(model, [1], 1)
        world.drain()
    assert [len(model.resident) for model in (pinned, favoured, last)] == [10, 10, 10]
    assert len(plain.resident) < 3
    assert "lower priority" in world.pager.evictions[-1].reason
