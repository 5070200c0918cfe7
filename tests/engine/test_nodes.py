"""Steps in flight, replicas and faults, on strict nodes whose answers come in a seeded order."""

import random
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import pytest

from nexamux.backends.device import Costs
from nexamux.backends.program import Store
from nexamux.engine.membership import MOST_LOSSES, WAIT_SECONDS
from nexamux.engine.options import ModelOptions
from nexamux.engine.router import REPLICA_SECONDS
from nexamux.errors import RequestError
from nexamux.memory.fit import working_bytes
from tests.engine.cluster_world import SPEED, Cards, Cluster
from tests.memory.strict_device import StrictProgram
from tests.memory.strict_experts import MixedProgram, Router
from tests.memory.test_experts import random_mixture
from tests.memory.test_properties import random_costs, random_hybrid

MB = 1_000_000
# Eight layers and an output matrix, 90 MB in all.
COSTS = Costs((10 * MB,) * 9, 8 * 8192, MB, 270, 32)
ROOMY, ONE_MODEL, HALF = 400 * MB, 110 * MB, 60 * MB


@pytest.fixture
def cluster(monkeypatch):
    made = []

    def make(budgets, models=1, **options):
        made.append(Cluster(monkeypatch, budgets, [StrictProgram(COSTS) for _ in range(models)], **options))
        return made[-1], *made[-1].models

    yield make
    for each in made:
        each.check_accounts()
        each.stop()


def prompt(seed, length=8):
    return random.Random(seed).choices(range(3, 1000), k=length)


def random_traffic(monkeypatch, seed, faults, kind=Cluster):
    rng = random.Random(seed)
    programs = [
        random_hybrid(rng) if seed % 2 else StrictProgram(random_costs(rng)) for _ in range(rng.randint(1, 4))
    ]
    if seed % 3 == 2 and kind is Cluster:
        programs[0] = random_mixture(rng)
    least = max(working_bytes(each.costs) + sum(map(each.block_bytes, Store)) for each in programs)
    sizes = [least + extra for extra in rng.choice([(0, 600_000), (600_000, 3 * MB), (3 * MB, 20 * MB)])]
    budgets = rng.choices(sizes, k=rng.randint(2, 4))
    shares = [rng.randint(1, 3) for _ in budgets] if rng.random() < 0.2 else ()
    world = kind(monkeypatch, budgets, programs, rng.choice([0, 50 * MB]), shares)
    events, cancelled, loads, most_nodes = Counter(), set(), [], len(budgets)
    for _ in range(600):
        model, chance = rng.choice(world.models), rng.random()
        running = [reply for reply in world.replies if not reply.over]
        living = [node for node in world.nodes if not node.dead]
        context = min(300, model.context_length)
        if chance < 0.04 and len(running) < 8 and context:
            earlier = rng.choice([[], *(reply.tokens for reply in world.replies)])
            tokens = earlier[: rng.choice([None, rng.randint(0, 99)])] + prompt(
                chance, rng.choice([3, 40, 150])
            )
            tokens = tokens[: context - 1]
            world.submit(model, tokens, rng.randint(1, min(40, context - len(tokens))))
        elif 0.04 <= chance < 0.045 and running:
            cancelled.add(reply := rng.choice(running))
            events["cancelled in flight"] += bool(reply.writes)
            reply.over = True
            world.wake()
        elif 0.045 <= chance < 0.052 and running:
            rng.choice(running).held ^= True
            world.wake()
        elif 0.052 <= chance < 0.056:
            with suppress(RequestError):
                world.worker.residency.configure({model: ModelOptions(pin=not model.pinned)})
            world.wake()
        elif 0.056 <= chance < 0.06 and not model.pinned:
            world.worker.residency.unload(model)
            world.wake()
        elif 0.06 <= chance < 0.064:
            loads.append(world.preload(model))
        elif 0.064 <= chance < 0.067:
            world.wait(rng.choice([10, 1000]))
        elif 0.067 <= chance < 0.072 and faults and living:
            world.kill(node := rng.choice(living), told=rng.random() < 0.5)
            events["died at work"] += bool(node.messages)
        elif 0.072 <= chance < 0.078 and faults:
            most_nodes = max(most_nodes, 1 + sum(not node.closed for node in world.nodes))
            world.join(rng.choice(sizes))
        elif 0.078 <= chance < 0.08 and faults and living:
            rng.choice(living).refuses = True
        elif chance > 0.5 and (chores := world.chores()):
            world.now += 0.03
            rng.choice(chores)()
        else:
            before = {reply: (reply.model, reply.computed) for reply in running}
            world.think()
            for reply, (copy, computed) in before.items():
                events["changed copy"] += reply.model is not copy
                events["set back"] += reply.computed < computed and not reply.over
            events["chunks in flight"] += any(len(reply.writes) > 1 for reply in running)
            events["at once"] += sum(bool(node.messages) for node in living) > 1
            events["replicated"] += any(each.replicas for each in world.models)
            world.check_accounts()
    for reply in world.replies:
        reply.held = False
    for _ in range(3):
        world.wait(WAIT_SECONDS)
        world.run()
    assert all(reply.over for reply in world.replies) and all(load.done() for load in loads)
    assert len(world.memory.pagers) <= most_nodes
    for reply in set(world.replies) - cancelled:
        assert reply.whole or (faults and reply.error), reply.error
        events["whole" if reply.whole else "failed"] += 1
    world.check_accounts()
    world.stop()
    return events


@pytest.fixture
def short_contexts(monkeypatch):
    monkeypatch.setattr("nexamux.engine.placer.FIRST_CONTEXT", 32)
    monkeypatch.setattr("nexamux.engine.router.FIRST_CONTEXT", 32)
    monkeypatch.setattr("nexamux.engine.placer._REPLY_TOKENS", 4)


@pytest.mark.parametrize("faults", [False, True])
def test_never_over_budget_no_token_lost_or_repeated_and_all_end(monkeypatch, short_contexts, faults):
    events = sum((random_traffic(monkeypatch, seed, faults) for seed in range(5)), Counter())
    wanted = ["cancelled in flight", "changed copy", "set back", "chunks in flight", "at once", "replicated"]
    assert min(events[name] for name in wanted + ["died at work", "failed"] * faults) > 0
    assert events["whole"] > 25


def test_the_same_holds_on_several_gpus_of_one_machine(monkeypatch, short_contexts):
    events = sum((random_traffic(monkeypatch, seed, False, Cards) for seed in range(2)), Counter())
    assert events["whole"] > 10 and events["chunks in flight"] > 2


def test_models_go_to_different_nodes_and_run_at_the_same_time(cluster):
    world, *models = cluster([ROOMY] * 3, models=3)
    replies = [world.submit(model, prompt(0), 50) for model in models]
    assert world.run() < 55
    assert all(reply.whole for reply in replies)
    assert sorted(map(world.nodes_of, models)) == [[[0]], [[1]], [[2]]]


def test_a_model_goes_to_the_fastest_free_node_and_then_stays_with_its_weights(cluster):
    fast = type(SPEED)(1.2e9, 0, 1e8, 1e10, 1e-4, 1e-9)
    world, model = cluster([ROOMY] * 3, speeds=[SPEED, fast, SPEED])
    world.submit(model, prompt(0), 2)
    world.run()
    world.join(ROOMY, type(SPEED)(1e11, 0, 1e8, 1e12))
    world.wait(10_000)
    world.submit(model, prompt(1), 2)
    world.run()
    assert world.nodes_of(model) == [[1]]


def test_several_replies_keep_every_range_of_a_split_at_work(cluster):
    world, model = cluster([45 * MB] * 3)
    replies = [world.submit(model, prompt(seed), 60) for seed in range(6)]
    ticks = world.run()
    assert world.nodes_of(model) == [[0, 1, 2]] and all(reply.whole for reply in replies)
    assert min(len(node.steps) for node in world.nodes) > 0.9 * ticks
    assert Counter(map(len, world.nodes[0].steps)).most_common(1)[0][0] == 2


def test_the_first_node_of_a_split_has_its_next_step_waiting_unless_it_is_shared(cluster):
    world, model, other = cluster([ROOMY] * 3, models=2, shares=[1, 1, 1])
    for waiting, each in ((2, model), (1, other)):
        for seed in range(3):
            world.submit(each, prompt(seed), 100)
        world.run(until=lambda: len(world.replies[-1].tokens) > 20)
        world.run(but=world.nodes[:1])
        assert len(world.nodes[0].messages) == waiting


def test_the_chunks_of_one_long_prompt_keep_every_range_at_work(cluster):
    world, model = cluster([HALF] * 2)
    reply = world.submit(model, prompt(0, 1000), 1)
    ticks = world.run()
    assert reply.whole and 8 <= len(world.nodes[0].steps) >= ticks - 3


def test_no_reply_of_a_split_starves_behind_a_slow_first_range(cluster):
    world, model = cluster([45 * MB] * 3)
    replies = [world.submit(model, prompt(seed), 100) for seed in range(3)]
    for tick in range(200):
        world.tick(but=world.nodes[:1] * bool(tick % 4))
    lengths = [len(reply.tokens) for reply in replies]
    assert max(lengths) - min(lengths) <= 1 and min(lengths) > 20


def test_twin_prompts_share_blocks_only_once_they_are_written(cluster):
    world, model = cluster([HALF] * 2)
    replies = [world.submit(model, prompt(0, 320) + prompt(seed + 1), 2) for seed in range(3)]
    world.run()
    assert [reply.reused for reply in replies] == [0, 320, 320]


def busy_pair(cluster, budgets=(ROOMY, ROOMY), models=1):
    """A model with a replica, and a conversation on each node."""
    world, model, *others = cluster(budgets, models, host_budget=ROOMY)
    replies = [world.submit(model, prompt(seed, 70), 40) for seed in range(2)]
    world.run()
    assert world.nodes_of(model) == [[0], [1]] and replies[0].model is not replies[1].model
    return world, model, replies, *others


def test_a_busy_model_is_replicated_until_it_has_a_node_for_each_reply(cluster):
    world, model = cluster([ROOMY] * 6)
    replies = [world.submit(model, prompt(seed), 100) for seed in range(4)]
    world.run()
    assert len(world.nodes_of(model)) == len({reply.model for reply in replies}) == 4
    assert all(reply.whole for reply in replies) and model.decode.tokens == 400


def test_a_conversation_returns_to_its_node_though_another_is_free(cluster):
    world, model, replies = busy_pair(cluster)
    for talk in replies:
        other = world.submit(model, talk.tokens[:2], 30)
        world.tick()
        turn = world.submit(model, talk.tokens + prompt(9), 3)
        world.run()
        assert (turn.model, turn.reused, other.whole) == (talk.model, len(talk.tokens) - 1, True)


def test_a_shared_system_prompt_does_not_draw_everyone_to_one_node(cluster):
    world, model, (talk, _) = busy_pair(cluster)
    replies = [world.submit(model, talk.tokens[:64] + prompt(seed + 5), 5) for seed in range(6)]
    assert sorted(Counter(reply.model for reply in replies).values()) == [3, 3]


def test_a_replica_goes_when_it_is_idle_and_one_copy_stays(cluster):
    world, model, _ = busy_pair(cluster)
    paged = sum(copy.paged_in_bytes for copy in model.copies)
    for seed in range(4):
        world.submit(model, prompt(seed + 5), 2)
        world.run()
        world.wait(REPLICA_SECONDS / 3)
    world.wait(10 * REPLICA_SECONDS)
    world.run()
    assert len(world.nodes_of(model)) == 1
    assert sorted(bool(node.inner.allocated) for node in world.nodes) == [False, True]
    assert sum(copy.paged_in_bytes for copy in model.copies) == paged


def test_a_replica_is_crowded_out_before_any_only_copy(cluster):
    world, model, _, second = busy_pair(cluster, (ONE_MODEL, ONE_MODEL), models=2)
    world.submit(second, prompt(0), 2)
    world.run()
    assert second.resident_bytes == second.weight_bytes
    assert max(copy.resident_bytes for copy in model.copies) == model.weight_bytes
    assert len(world.nodes_of(model)) == 1


def test_ttl_unload_settings_and_a_changed_file_treat_replicas_as_one_model(cluster):
    world, model, _ = busy_pair(cluster)
    world.worker.residency.configure({model: ModelOptions(ttl=100, priority=3)})
    model.name = "renamed"
    assert {(copy.priority, copy.parts[0].name) for copy in model.copies} == {(3, "renamed")}
    world.wait(90)
    held = world.submit(model, world.replies[1].tokens + prompt(3), 2)
    held.held = True
    world.wait(90)
    assert all(copy.has_weights for copy in model.copies)
    held.held = False
    world.wake()
    world.run()
    world.wait(101)
    assert not any(copy.has_weights for copy in model.copies) and len(model.copies) == 2
    world.preload(model)
    world.run()
    world.worker.residency.unload(model)
    world.wait(0)
    assert not any(copy.has_weights for copy in model.copies)
    model.retired = True
    world.wait(0)
    world.run()
    assert not (model.replicas or world.memory.models or any(node.inner.allocated for node in world.nodes))


def test_a_slow_or_fetching_node_holds_up_no_other(cluster):
    world, stuck, free = cluster([ROOMY] * 2, models=2)
    waiting = world.submit(stuck, prompt(0), 5)
    for _ in ("fetching", "stepping"):
        reply = world.submit(free, prompt(1), 20)
        world.run(but=world.nodes[:1])
        assert reply.whole and not waiting.over
        world.tick()


def test_no_request_waits_for_a_replica_that_is_fetching(cluster):
    world, model = cluster([ROOMY] * 2)
    for _ in range(2):
        replies = [world.submit(model, prompt(seed), 20) for seed in range(4)]
        world.run(but=world.nodes[1:])
        assert world.nodes[1].fetches and all(reply.whole for reply in replies)


def test_models_that_do_not_fit_together_take_turns_whatever_other_nodes_do(cluster):
    world, first, second, apart = cluster([ONE_MODEL], models=3)
    for model in (first, second):
        world.submit(model, prompt(0), 100)
    world.run(until=lambda: second.has_weights)
    world.join(ONE_MODEL)
    world.submit(apart, prompt(0), 300)
    owners = []
    while not any(reply.over for reply in world.replies):
        world.tick()
        owners.append(world.memory.pagers[0].tenants[-1].name)
    assert 4 <= sum(a != b for a, b in pairwise(owners)) <= 12


def test_a_reply_outlives_the_nodes_under_it(cluster):
    world, model = cluster([HALF] * 4)
    reply = world.submit(model, prompt(0, 100), 60)
    for length, told in ((110, True), (130, False)):
        world.run(until=lambda length=length: len(reply.tokens) == length)
        world.kill(world.nodes[world.nodes_of(model)[0][-1]], told)
    world.run()
    assert reply.whole and not any(world.nodes[at].dead for at in world.nodes_of(model)[0])


def test_a_reply_whose_node_dies_goes_to_a_replica(cluster):
    world, model, (talk, _) = busy_pair(cluster, (ROOMY,) * 3)
    reply = world.submit(model, talk.tokens + prompt(3), 20)
    world.run(until=lambda: len(reply.tokens) > reply.prompt_tokens + 5)
    world.kill(reply.model.parts[0].pager.device)
    world.run()
    assert reply.whole and not world.nodes[2].steps and len(world.nodes_of(model)) == 1


def test_with_no_node_left_a_reply_waits_for_one_but_not_for_ever(cluster):
    world, model = cluster([ROOMY])
    reply = world.submit(model, prompt(0), 40)
    world.run(until=lambda: len(reply.tokens) > 20)
    world.kill(world.nodes[0])
    world.run()
    world.wait(WAIT_SECONDS - 1)
    node = world.join(ROOMY)
    world.run()
    assert reply.whole

    world.kill(node)
    world.think()
    waiting = world.submit(model, prompt(1), 4)
    world.wait(WAIT_SECONDS - 1)
    assert not waiting.over
    world.wait(2)
    late, load = world.submit(model, prompt(2), 4), world.preload(model)
    world.run()
    assert model.context_length == 4096
    assert {str(e) for e in (waiting.error, late.error, load.exception())} == {
        "No node is left to run m0. node 1 died."
    }


def test_a_model_that_one_node_cannot_run_goes_to_another(cluster):
    world, model = cluster([ROOMY] * 2)
    world.nodes[0].refuses = True
    reply = world.submit(model, prompt(0), 4)
    world.run()
    assert reply.whole and world.nodes_of(model) == [[1]]
    world.nodes[1].refuses = True
    reply = world.submit(model, prompt(1), 4)
    world.run()
    assert str(reply.error) == "Its weights could not be read."


def test_a_newcomer_that_cannot_run_its_share_costs_no_reply(cluster):
    world, model = cluster([HALF])
    replies = [world.submit(model, prompt(0), 60)]
    world.run(until=lambda: len(replies[0].tokens) > 20)
    node = world.join(HALF)
    for seed in range(2):
        node.refuses = True
        replies.append(world.submit(model, prompt(seed + 1), 4))
        world.run()
    assert all(reply.whole for reply in replies) and world.nodes_of(model) == [[0]] and node.steps


def test_replies_leave_a_replica_that_its_node_cannot_run(cluster):
    world, model, (_, talk) = busy_pair(cluster)
    reply = world.submit(model, talk.tokens + prompt(3), 20)
    (node := talk.model.parts[0].pager.device).refuses = True
    world.run()
    assert reply.whole and not node.refuses and not node.inner.allocated
    for seed in range(4):
        world.submit(model, prompt(seed + 5), 20)
    world.run()
    assert len(world.nodes_of(model)) == 1


def test_a_mixture_that_pages_experts_holds_up_no_other_node(monkeypatch):
    costs = Costs((MB,) * 9, 8 * 8192, 25 * MB, 270, 32, expert_bytes=(2 * MB,) * 8)
    mixture = MixedProgram(costs, [16] * 8, 2, Router([16] * 8, 2))
    world = Cluster(monkeypatch, [ONE_MODEL] * 2, [mixture, StrictProgram(COSTS)])
    world.worker.residency.configure({world.models[1]: ModelOptions(pin=True)})
    slow = world.submit(world.models[0], prompt(0), 10)
    world.run(until=lambda: len(slow.tokens) > 9)
    fast = world.submit(world.models[1], prompt(1), 20)
    assert world.run(until=lambda: fast.over) < 25 and not slow.over
    world.run()
    assert slow.whole and fast.whole and max(n.inner.calls["route"] for n in world.nodes) > 20
    assert not any(node.waits for node in world.nodes)
    world.stop()


def test_the_history_has_the_time_that_nodes_took_to_page_in(cluster):
    world, asked, loaded = cluster([ROOMY], models=2)
    world.nodes[0].paging_seconds = 0.01
    world.submit(asked, prompt(0), 20)
    world.run()
    world.preload(loaded)
    world.run(until=lambda: loaded.has_weights)
    world.wait(5)
    world.run()
    first, second = (entry.seconds for entry in world.memory.history.page_ins)
    assert 0.01 <= first < 0.2 and 5 <= second < 5.2


def test_a_request_that_brings_down_every_node_is_given_up(cluster):
    world, model = cluster([ROOMY] * 8)
    reply = world.submit(model, prompt(0), 4)
    while not reply.over:
        for node in world.nodes:
            node.dead |= bool(node.steps)
        world.tick()
    assert sum(node.dead for node in world.nodes) == MOST_LOSSES
    assert "4 nodes were lost while they ran this request" in str(reply.error)


def test_a_model_that_streams_is_split_once_a_node_joins(cluster):
    world, model = cluster([HALF])
    reply = world.submit(model, prompt(0), 60)
    world.run(until=lambda: len(reply.tokens) > 20)
    node = world.join(HALF)
    world.run(until=lambda: len(reply.tokens) > 40, but=[node])
    assert len(reply.tokens) > 40 and node.fetches  # it streams on while the node fetches
    world.run()
    assert reply.whole and world.nodes_of(model) == [[0, 1]]
    assert model.resident_bytes == model.weight_bytes


def test_restarts_keep_a_pin_and_do_not_lengthen_the_list_of_devices(cluster):
    world, model = cluster([HALF] * 2)
    world.worker.residency.configure({model: ModelOptions(pin=True)})
    for at in range(10):
        world.kill(world.nodes[at])
        world.wait(at * 10)
        world.join(HALF)
        world.run()
        assert model.pinned and model.resident_bytes == model.weight_bytes
    assert len(world.memory.pagers) == 2


def test_a_restarted_node_takes_its_own_place_in_the_list(cluster):
    world, _ = cluster([HALF] * 3)
    for node in world.nodes[:2]:
        world.kill(node)
    world.think()
    world.worker.join(world.device(1, HALF), SPEED)
    assert [(pager.device.name, pager.lost) for pager in world.memory.pagers] == [
        ("node 0", True),
        ("node 1", False),
        ("node 2", False),
    ]
