"""The engine's real worker on strict nodes, with no thread: the test decides who acts next, and the time."""

from types import SimpleNamespace

import pytest

from nexamux.backends.probe import Speed
from nexamux.engine.loader import Load
from nexamux.engine.meters import Meter
from nexamux.engine.model import Model
from nexamux.engine.options import ModelOptions
from nexamux.engine.report import device_statuses, model_statuses
from nexamux.engine.scheduler import Progress
from nexamux.engine.worker import Worker
from nexamux.errors import DeviceError
from nexamux.memory.memory import Memory
from nexamux.memory.spread import Spread
from tests.engine.queued_device import QueuedDevice
from tests.memory.strict_device import NO_FILE, StrictDevice, digest, embed
from tests.memory.strict_experts import MixedDevice

SPEED = Speed(1e9, 0, 1e8, 8e9, 1e-4, 1e-9)


class NodesDevice(MixedDevice):
    resize_scratch = StrictDevice.resize_scratch  # it is not told when a step is given up half way


def strict_node(number, budget):
    node = QueuedDevice(NodesDevice(budget), f"node {number}")
    node.waits = 0  # for which the engine's thread stood still

    def work_until(future):
        while not future.done():
            node.waits += 1
            node.work()

    node.on_wait = work_until
    node.backend = "cpu"  # or its memory would be given back when it is idle
    return node


class StrictModel(Model):
    def __init__(self, name, memory, program):
        Spread.__init__(self, name, memory, program, SimpleNamespace(**vars(NO_FILE), changed=lambda: False))
        self.embedding = SimpleNamespace(rows=lambda tokens, lengths: embed(tokens))
        self.options, self.prefill, self.decode = ModelOptions(), Meter(), Meter()
        self.pooling = self.last_used = self.keep_seconds = None
        self.retired = False
        self._trained_context = self._default_context = 4096


class StrictReply(Progress):
    """Checks that each row of logits comes once, in order, from the right KV."""

    def __init__(self, model, prompt, length):
        super().__init__(list(prompt), len(prompt), model=model, first_output=len(prompt) - 1)
        self.served, self.final_length = model, len(prompt) + length
        self.over, self.error, self.reused = False, None, None

    def note_admission(self):
        self.reused = self.computed if self.reused is None else self.reused

    def fail(self, error):
        if not self.over:
            self.over, self.error = True, error

    def advance(self, count, rows):
        assert not self.error and len(self.tokens) < self.final_length
        self.computed += count
        for seen, _, decoded in rows:
            self.first_output += 1
            assert self.first_output == len(self.tokens) and seen == digest(self.tokens)
            assert decoded >= len(self.tokens) - self.prompt_tokens  # rebuilt KV takes the same kernels
            self.tokens.append(int(seen % 3))
        self.over |= len(self.tokens) == self.final_length

    @property
    def whole(self):
        return len(self.tokens) == self.final_length


class Cluster:
    device = staticmethod(strict_node)

    def __init__(self, monkeypatch, budgets, programs, host_budget=0, shares=(), speeds=()):
        self.now, self.woken = 1000.0, True
        for module in ("worker", "loader"):
            monkeypatch.setattr(f"nexamux.engine.{module}.time", SimpleNamespace(monotonic=lambda: self.now))
        # The worker outlives any exception, so a strict device's objection would pass for a failed step.
        monkeypatch.setattr("nexamux.engine.worker.log.warning", self.on_warning)
        self.nodes = [self.device(at, budget) for at, budget in enumerate(budgets)]
        self.memory = Memory(self.nodes, host_budget, speeds or [SPEED] * len(budgets), shares)
        self.worker = Worker(self.memory, self.wake)
        self.models = [StrictModel(f"m{at}", self.memory, each) for at, each in enumerate(programs)]
        self.replies = []

    def on_warning(self, *_, exc_info=False):
        if exc_info:
            raise

    def wake(self):
        self.woken = True

    def submit(self, model, prompt, length):
        self.replies.append(reply := StrictReply(model, prompt, length))
        reply.timed_until = self.now
        self.worker.generations.add(reply)
        self.worker.arrive(reply, self.now)
        self.wake()
        return reply

    def preload(self, model):
        self.worker.load(load := Load(model))
        self.wake()
        return load.done

    def join(self, budget, speed=SPEED):
        self.nodes.append(node := strict_node(len(self.nodes), budget))
        self.worker.join(node, speed)
        self.wake()
        return node

    def kill(self, node, told=True):
        """Unless `told`, the engine learns of it only from a future."""
        node.dead = True
        if told:
            self.worker.membership.leave(node, f"{node.name} died.")
            self.wake()

    def wait(self, seconds):
        self.now += seconds
        self.wake()
        self.think()

    def think(self):
        """As the engine's thread does: until it has nothing to do, and then only if it is woken."""
        if self.woken:
            self.woken = False
            for _ in range(2000):
                self.worker.sweep()
                if not self.worker.advance():
                    return
            pytest.fail("the engine never sleeps")

    def chores(self, but=()):
        nodes = [node for node in self.nodes if node not in but]
        return [node.fetch for node in nodes if node.fetches] + [node.work for node in nodes if node.messages]

    def tick(self, but=()):
        """Every node does one thing, as if at the same time. Returns how many did."""
        self.think()
        self.now += 0.02
        chores = self.chores(but)
        for chore in chores:
            chore()
        return len(chores)

    def run(self, until=lambda: False, but=()):
        """Until then, or until nothing more happens. Returns the ticks that it took."""
        for ticks in range(20_000):
            if until() or not self.tick(but):
                return ticks
        pytest.fail("it never comes to rest")

    def nodes_of(self, model):
        """As the status has them: for each copy, its nodes."""
        [status] = model_statuses([model], list(self.worker.generations))
        devices = device_statuses(self.memory, ())
        copies = [
            [devices[each.device].name for each in status.placements if each.replica == replica]
            for replica in range(status.replicas)
        ]
        return sorted([int(name.split()[1]) for name in names] for names in copies if names)

    def check_accounts(self):
        parts = [part for model in self.models for copy in model.copies for part in copy.parts]
        for pager in self.memory.pagers:
            own = [part for part in parts if part.pager is pager]
            held = sum(part.bytes_of(part.resident) + part.kv_bytes for part in own)
            assert pager.ledger.used_bytes == held + pager.scratch_bytes
            node = pager.device
            if not (node.dead or node.calls or node.messages):
                assert node.inner.allocated == pager.ledger.used_bytes

    def stop(self):
        self.worker.stop(DeviceError("Stopped."))
        for node in self.nodes:
            if node.calls:
                node.flush()
            while node.messages:
                node.work()
            assert node.dead or not node.inner.allocated
        assert not (self.memory.host.used_bytes or self.worker.generations)
        assert all(model.pinned for model in self.memory.models)


class StrictCard(StrictDevice):
    """On this machine. While a step is left running, it may be asked only to give things up."""

    backend = "opencl"
    dead = closed = running = False
    calls = messages = ()

    def __init__(self, number, budget):
        super().__init__(budget)
        self.name, self.inner = f"card {number}", self

    def open(self, program, file):
        runner = super().open(program, file)
        begin, finish, new_kv_block = runner.begin, runner.finish, runner.new_kv_block

        def between_steps(call, running):
            def checked(*arguments):
                assert not self.running
                self.running = running
                return call(*arguments)

            return checked

        runner.begin, runner.new_kv_block = between_steps(begin, True), between_steps(new_kv_block, False)
        runner.finish = lambda: setattr(self, "running", False) or finish()
        return runner

    def resize_scratch(self, size):
        assert not self.running
        super().resize_scratch(size)


class Cards(Cluster):
    """Several GPUs in place of nodes. The engine's thread does all the waiting, so it is given one move."""

    device = StrictCard

    def think(self):
        self.worker.sweep()
        self.woken = self.worker.advance()
        self.now += 0.03

    def chores(self, but=()):
        return [self.think] * self.woken
