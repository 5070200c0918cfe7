"""Placing, on the real costs of the 8B shape. None of this needs a driver."""

import random
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import pytest

from nexamux.backends.opencl.plan import Plan
from nexamux.backends.probe import Speed
from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.backends.select import open_device
from nexamux.engine.placer import planned_context
from nexamux.memory.fit import tokens_that_fit
from nexamux.memory.placement import Anatomy, Offer, most_tokens, place, place_on_nodes, ranges_by_share
from nexamux.sizes import MIB
from nexamux.weights.shape import Shape
from nexamux.weights.tensor import TensorType
from tests.memory.strict_device import StrictDevice
from tests.memory.world import World, speed
from tests.model_files import program_without_file

GIB = 1024 * MIB
LAYERS = 36
CARD = speed(read=2e11, upload=1.2e10, prefill=2e12)
PROCESSOR = speed(read=3e10, upload=3e10, prefill=2e11)


EIGHT_B = program_without_file(
    Shape("qwen3", LAYERS, 4096, 12288, 32, 8, 128, vocab=151669, context=65536), TensorType.Q2_0
)
ANATOMY = Anatomy(EIGHT_B)


def gpu_costs(program, budget_bytes):
    return Plan(program, budget_bytes).costs


@pytest.fixture(scope="module")
def cpu_costs():
    with closing(open_device("cpu", MIB, 1)) as device:
        yield device.costs


def offers(*devices):
    return tuple(
        Offer(at, int(gib * GIB), costs(EIGHT_B, int(gib * GIB)), ANATOMY, rate)
        for at, (costs, gib, rate) in enumerate(devices)
    )


def layer_counts(ranges):
    return {device: stop - first for device, first, stop in ranges}


def test_the_8b_shape_holds_24000_tokens_with_a_card_of_three_and_a_half_gib(cpu_costs):
    card, processor = StrictDevice(7 * GIB // 2), StrictDevice(7 * GIB // 2)
    card.costs, processor.costs = gpu_costs, cpu_costs
    assert tokens_that_fit(gpu_costs(EIGHT_B, card.budget_bytes), card.budget_bytes) < 24_000
    world = World([card, processor], 0, [EIGHT_B], [CARD, PROCESSOR])
    [model] = world.models
    world.submit(model, [1] * 500, 3)
    world.drain()
    assert (model.ranges, processor.allocated) == (((0, 0, LAYERS),), 0)

    sequence = world.submit(model, [2] * 24_000, 3)
    world.drain()
    world.check_accounts()
    assert len(sequence.tokens) == 24_003
    assert [device for device, *_ in model.ranges] == [0, 1]
    for part in model.parts:
        assert part.kv_bytes >= 24_000 // KV_BLOCK_TOKENS * part.program.layers * EIGHT_B.layer_bytes[0][0]


def test_a_model_that_fits_the_preferred_device_stays_there_whatever_the_speeds(cpu_costs):
    assert place(offers((gpu_costs, 3.5, PROCESSOR), (cpu_costs, 64, CARD)), 2048) == ((0, 0, LAYERS),)


def test_what_does_not_fit_is_streamed_or_left_to_the_cpu_whichever_is_faster(cpu_costs):
    slow_bus = offers((gpu_costs, 1.7, speed(2e11, 3e9, 2e12)), (cpu_costs, 8, PROCESSOR))
    (_, _, stop), (device, *_) = place(slow_bus, 2048)
    assert device == 1
    assert slow_bus[0].excess_bytes(2048)[0, stop] == 0 < slow_bus[0].excess_bytes(2048)[0, stop + 1]
    slow_cpu = offers((gpu_costs, 1.7, speed(2e11, 2.5e10, 2e12)), (cpu_costs, 8, speed(5e9, 3e10)))
    assert place(slow_cpu, 2048) == ((0, 0, LAYERS),)
    assert len(place(slow_cpu, 2048, stream=False)) == 2


def test_equal_cards_share_by_memory_and_a_faster_one_takes_more():
    def first_share(*cards):
        return layer_counts(place(offers(*((gpu_costs, *card) for card in cards)), 24_576))[0] / LAYERS

    assert first_share((4, CARD), (4, CARD)) == pytest.approx(1 / 2, abs=0.05)
    assert first_share((2.5, CARD), (5, CARD)) == pytest.approx(1 / 3, abs=0.05)
    assert first_share((4, speed(4e11, 1.2e10, 4e12)), (4, CARD)) > 0.65
    assert first_share((4, speed(1e11, 1.2e10, 1e12)), (4, CARD)) < 0.4


def test_any_ranges_cover_the_layers_and_hold_what_was_promised(cpu_costs):
    rng = random.Random(0)
    for _ in range(12):
        devices = [
            (rng.choice([gpu_costs, cpu_costs]), 2 ** rng.uniform(-3, 3), rng.choice([CARD, PROCESSOR]))
            for _ in range(rng.randint(2, 4))
        ]
        offered = offers(*devices)
        tokens = most_tokens(offered, 1 << 20)
        assert place(offered, tokens + 1) is None
        ranges = place(offered, tokens)
        assert (ranges[0].first_layer, ranges[-1].stop_layer) == (0, LAYERS)
        assert all(a.stop_layer == b.first_layer and a.device < b.device for a, b in pairwise(ranges))
        for device, first, stop in ranges:
            budget = offered[device].budget_bytes
            assert tokens_that_fit(devices[device][0](EIGHT_B.cut(first, stop), budget), budget) >= tokens


def node(read=3e10, upload=2e9, hop=3e-4, link=1e9):
    return Speed(read, 0, upload, 8 * read, hop, 1 / link)


def test_nodes_share_a_model_by_speed_as_far_as_their_memory_allows(cpu_costs):
    def counts(*nodes):
        return list(layer_counts(place_on_nodes(offers(*nodes), 2048)).values())

    assert counts((cpu_costs, 2, node()), (gpu_costs, 2, node())) in ([19, 17], [20, 16])
    assert counts((cpu_costs, 2.2, node(6e10)), (cpu_costs, 2.2, node()))[0] in (24, 25, 26)
    assert counts((cpu_costs, 1, node(6e10)), (cpu_costs, 2.2, node()))[0] < 16


def test_a_model_stays_whole_on_a_node_unless_a_split_is_much_faster(cpu_costs):
    assert len(place_on_nodes(offers(*[(cpu_costs, 2.7, node())] * 4), 2048)) == 1
    cards = [(gpu_costs, 2, node(3e11))] * 2
    assert list(layer_counts(place_on_nodes(offers((cpu_costs, 64, node()), *cards), 2048))) == [1, 2]


def test_a_split_beats_streaming_unless_the_link_is_too_slow(cpu_costs):
    def ranges(**link):
        return len(place_on_nodes(offers(*[(cpu_costs, 2, node(**link))] * 2), 2048))

    assert (ranges(), ranges(hop=2), ranges(link=1e4)) == (2, 1, 1)


def test_of_dozens_of_nodes_a_model_takes_the_few_that_it_needs(cpu_costs):
    nodes = offers(*[(cpu_costs, 1, node())] * 60)
    busy = tuple(replace(offer, load=offer.device < 30) for offer in nodes)
    ranges = place_on_nodes(busy, 2048)
    assert 3 <= len(ranges) <= 6 and ranges[0].device >= 30
    assert not any(nodes[at].excess_bytes(2048)[first, stop] for at, first, stop in ranges)


def test_shares_round_to_whole_layers():
    assert ranges_by_share([3, 1], range(37)) == ((0, 0, 27), (1, 27, 36))
    assert ranges_by_share([1, 0.001, 1], range(6)) == ((0, 0, 2), (1, 2, 3), (2, 3, 5))
    assert ranges_by_share([0, 1, 0.01], range(5)) == ((1, 0, 4),)
    assert ranges_by_share([1, 1, 1], (0, 1, 2, 9)) == ((0, 0, 2), (1, 2, 9))


def test_contexts_are_planned_in_steps():
    assert list(map(planned_context, [1, 2048, 2049, 3073, 24_512])) == [2048, 2048, 3072, 4096, 24_576]
