"""The whole engine and the real kernels, on nodes that are threads: the text is one machine's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from nexamux.backends.select import Selection, open_device
from nexamux.engine.engine import Engine
from nexamux.engine.request import Request, Sampling, Token
from nexamux.sizes import MIB
from tests.daemon import wait_until
from tests.engine.cluster_world import SPEED
from tests.engine.queued_device import QueuedDevice
from tests.model_files import write_tiny_model
from tests.models.embedders import write_embedder
from tests.running import Reply

SEEDED = {"sampling": Sampling(seed=1), "ignore_eos": True, "max_tokens": 24}
PROMPTS = [list(b"Only hidden states cross the network. " * times) for times in (5, 1, 2)]


@pytest.fixture
def node():
    with ExitStack() as stack:

        def start(name):
            device = QueuedDevice(stack.enter_context(closing(open_device("cpu", 64 * MIB, 1))), name)
            thread = stack.enter_context(ThreadPoolExecutor(1))
            device.on_message = lambda: thread.submit(device.work)
            device.on_fetch = lambda: thread.submit(device.fetch)
            return device

        yield start


def one_machine(path):
    return Engine(open_device("cpu", 64 * MIB, 1), [path])


def texts(engine):
    return [reply.tokens() for reply in [Reply(engine, "m", prompt, **SEEDED) for prompt in PROMPTS]]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen35", "gemma4", "qwen3moe"])
def test_a_split_gives_the_same_text_even_if_a_node_dies_and_another_joins(tmp_path, node, family):
    path = write_tiny_model(tmp_path / "m.gguf", family, context=256)
    with one_machine(path) as engine:
        expected = texts(engine)
    nodes = [node("first"), node("second")]
    with Engine(Selection(nodes, [SPEED] * 2, [1, 1]), [path]) as engine:
        assert texts(engine) == expected
        assert all(each.steps for each in nodes)
        events = []

        def disturb(event):
            events.append(event)
            if len(events) == 6:
                nodes[1].dead = True
            elif len(events) == 14:
                nodes.append(node("third"))
                engine.add_device(nodes[2], SPEED)

        reply = engine.submit(engine.catalog.find("m"), Request(PROMPTS[0], **SEEDED), disturb)
        wait_until(lambda: reply.over)
        assert [event.id for event in events if isinstance(event, Token)] == expected[0]
        assert texts(engine) == expected
        assert [device.name for device in engine.status().devices] == ["first", "third"]
    assert nodes[2].steps and all(each.closed for each in nodes)


def test_replicas_give_the_same_text_and_are_one_model_in_the_status(tmp_path, node):
    path = write_tiny_model(tmp_path / "m.gguf", context=256)
    with one_machine(path) as engine:
        expected = texts(engine)
    nodes = [node("first"), node("second")]
    with Engine(Selection(nodes, [SPEED] * 2), [path]) as engine:
        for _ in range(20):
            if all(each.steps for each in nodes):
                break
            assert texts(engine) == expected
        [status] = engine.status().models
        assert [(each.replica, each.first_unit) for each in status.placements] == [(0, 0), (1, 0)]
        assert status.replicas == 2 and status.resident_bytes == status.weight_bytes
        assert all(each.steps for each in nodes)


def test_vectors_are_the_same_over_a_split(tmp_path, node):
    path, vectors = write_embedder(tmp_path / "m.gguf"), []
    for engine in (one_machine(path), Engine(Selection([node("a"), node("b")], [SPEED] * 2, [1, 1]), [path])):
        with engine:
            vectors.append(
                engine.vectors(engine.catalog.find("m"), [[5, 6, 7] * times for times in range(1, 60, 5)])
            )
    assert np.array_equal(*vectors)
