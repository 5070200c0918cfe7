"""The engine's loop on strict devices, with a clock that gives every token 4 ms."""

from collections import Counter
from contextlib import suppress

import pytest

from nexamux.backends.device import Step
from nexamux.backends.probe import Speed
from nexamux.engine.faults import attend_to_fault
from nexamux.engine.placer import Placer
from nexamux.engine.runs import prepare
from nexamux.engine.scheduler import Progress, Scheduler
from nexamux.errors import DeviceError
from nexamux.memory.fit import blocks_for
from nexamux.memory.memory import Memory
from nexamux.memory.spread import Spread
from tests.memory.strict_device import NO_FILE, StrictDevice, StrictProgram, digest, embed


def speed(read, upload, prefill=None):
    return Speed(read, 0, upload, prefill or 8 * read)


def world_of(budgets, host_budget, costs, speeds=(), shares=()):
    return World(
        list(map(StrictDevice, budgets)), host_budget, list(map(StrictProgram, costs)), speeds, shares
    )


class World:
    def __init__(self, devices, host_budget, programs, speeds=(), shares=()):
        self.devices = devices
        self.memory = Memory(self.devices, host_budget, speeds, shares)
        self.scheduler = Scheduler(self.memory.kv)
        self.placer = Placer(self.memory, self.scheduler)
        self.models = [Spread(f"m{at}", self.memory, each, NO_FILE) for at, each in enumerate(programs)]
        self.final_length, self.finished, self.events, self.now = {}, [], Counter(), 0.0
        self.flights, self.most_flights = [], 0  # steps whose results are held back
        self.guesses = False

    def submit(self, model, prompt, reply_tokens, scored=False):
        sequence = Progress(
            list(prompt), len(prompt), model=model, first_output=0 if scored else len(prompt) - 1
        )
        sequence.keeps_kv = not model.program.encoder_context
        self.final_length[sequence] = len(prompt) + reply_tokens
        self.placer.arrive(sequence, self.now)
        return sequence

    def add_encoder(self, costs):
        program = StrictProgram(costs, is_last=False, encoder_context=512)
        self.models.append(Spread("encoder", self.memory, program, NO_FILE))
        return self.models[-1]

    def submit_together(self, model, prompts, reply_tokens):
        sequences = [self.submit(model, prompt, reply_tokens) for prompt in prompts]
        for sequence in sequences:
            sequence.call = sequences[0].call
        return sequences

    def end(self, sequence):
        self.placer.leave(sequence, self.now)
        self.finished.append(sequence)

    def pin(self, model, pinned=True):
        self.memory.models[model] = None
        model.pinned = pinned

    def unload(self, model, reason):
        with suppress(DeviceError):
            self.memory.unload(model, reason)
        self.attend_to_faults()

    def attend_to_faults(self):
        if any(pager.fault for pager in self.memory.pagers):
            self.land()
        for pager in self.memory.pagers:
            self.events["shrunk"] += bool(pager.fault and not pager.device.broken)
            for sequence in attend_to_fault(pager, self.memory, self.scheduler, self.placer, self.now):
                self.events["failed"] += 1
                self.end(sequence)

    def settle(self):
        if self.placer.waiting:
            self.land()
        before = {model: model.ranges for model in self.models}
        running = {s.model for s in self.scheduler.sequences if s.kv_blocks and not (s.held or s.parked)}
        replying = {
            s.model for s in self.scheduler.sequences if len(s.tokens) > s.prompt_tokens and not s.held
        }
        for sequence in self.placer.settle(self.now):
            self.events["homeless"] += 1
            self.end(sequence)
        self.placer.regrow(self.now)
        moved = {model for model in self.models if model.ranges != before[model]}
        assert not moved & running
        self.events.update({"moved": len(moved), "moved in mid-reply": len(moved & replying)})

    def advance(self):
        self.attend_to_faults()
        self.settle()
        active = [sequence for sequence in self.scheduler.sequences if not (sequence.held or sequence.parked)]
        plan = self.scheduler.plan()
        if self.flights and (not plan or plan.paused):
            self.land()
            return self.advance()
        assert bool(plan) == any(not sequence.held for sequence in self.scheduler.sequences)
        if plan:
            assert active[0] not in plan.paused
            with suppress(DeviceError):
                self.carry_out(plan)
            self.attend_to_faults()
        return plan

    def count(self, event, model, amount=1):
        self.events[event] += amount
        self.events[f"split {event}"] += amount * (len(model.parts) > 1)

    def carry_out(self, plan):
        kv, model = self.memory.kv, (plan.admitted or plan.work[0].sequence).model
        for sequence in plan.paused:
            kv.release(sequence)
            self.count("paused", sequence.model)
        self.memory.select(model, self.scheduler.busy)
        if sequence := plan.admitted:
            spilled = [part.spilled_bytes for part in model.parts]
            kv.admit(model, sequence, sequence.first_output)
            self.count("reused", model, sequence.computed)
            restored = any(part.spilled_bytes < was for part, was in zip(model.parts, spilled, strict=True))
            self.count("restored", model, restored)
            self.count("shared a state", model, bool(sequence.state and sequence.state.users > 1))
            return
        self.flights.append((plan, self.run_step(model, plan.work)))
        self.now += (seconds := 0.01 + 0.004 * sum(work.count for work in plan.work))
        self.scheduler.record(plan, seconds, 0)
        self.count("steps", model)
        self.land(self.most_flights)

    def run_step(self, model, works):
        tokens = []
        for work in works:
            sequence = work.sequence
            tokens += (sequence.tokens + sequence.guesses)[sequence.position :][: work.count]
            self.count("ran ahead", model, bool(sequence.ahead))
            self.count("checkpoints", model, bool(work.checkpoint))
        values = embed(tokens)
        try:
            for part, runs in zip(model.parts, prepare(self.memory.kv, works), strict=True):
                with part.pager:
                    values = part.pager.run(Step(runs, values))
        except DeviceError:
            given_up = [plan for plan, _ in self.flights if plan.work[0].sequence.model is model]
            self.flights = [
                flight for flight in self.flights if not any(flight[0] is plan for plan in given_up)
            ]
            for work in (*works, *(work for plan in given_up for work in plan.work)):
                self.count("abandoned a state", model, bool(work.sequence.state))
                self.memory.kv.abandon(work.sequence)
            raise
        return values

    def land(self, left=0):
        """Takes in the results of the steps under way, but for the newest."""
        while len(self.flights) > left:
            plan, values = self.flights.pop(0)
            for work in plan.work:
                count = work.count if work.sequence.model.program.encoder_context else work.outputs
                self.take(work.sequence, work.count, values[:count])
                values = values[count:]

    def take(self, sequence, count, logits):
        if sequence.model.program.encoder_context:
            assert logits == [(token, digest(sequence.tokens)) for token in sequence.tokens]
            self.count("embedded", sequence.model)
            self.end(sequence)
            return
        guesses, exact = iter(sequence.guesses), sequence.origin.exact_tokens == sequence.prompt_tokens
        sequence.computed += count - len(logits)
        for seen, decoded, trailing in logits:
            sequence.computed += 1
            sequence.first_output += 1
            assert seen == digest(sequence.tokens[: sequence.first_output])
            # Paused or not, a reply takes the decode kernels, and so does no prompt but for an earlier reply.
            replied = max(0, sequence.first_output - sequence.prompt_tokens)
            assert trailing >= replied and (decoded == replied or not exact)
            if sequence.first_output == len(sequence.tokens):
                sequence.tokens.append(_next_token(sequence.tokens))
                if len(sequence.tokens) == self.final_length[sequence] or sequence.tokens[-1] != next(
                    guesses, None
                ):
                    break
                self.count("guessed right", sequence.model)
        computed = sequence.computed
        self.memory.kv.share(sequence)
        self.count("rewound", sequence.model, sequence.computed < computed)
        if len(logits) and len(sequence.tokens) > sequence.prompt_tokens:
            sequence.guesses = self.guess(sequence.tokens)
        if len(sequence.tokens) == self.final_length[sequence]:
            self.count("exact" if exact else "inexact", sequence.model)
            sequence.ends_cleanly = True
            self.end(sequence)
        elif len(sequence.tokens) > sequence.room_tokens:
            self.placer.park(sequence)

    def guess(self, tokens):
        """Some right ones, and often a wrong one after them."""
        guesses = []
        for _ in range(digest(tokens) % 7 % 4 * self.guesses):
            guesses.append(_next_token(tokens + guesses))
        return guesses + [digest(tokens) % 11 % 3] * bool(guesses)

    def drain(self):
        for _ in range(10_000):
            if not self.scheduler.sequences:
                return
            self.advance()
        pytest.fail("some sequences were never served")

    def check_accounts(self):
        parts = [part for model in self.models for part in model.parts]
        in_use = {piece for s in self.scheduler.sequences for block in _held(s) for piece in block.pieces}
        for sequence in self.scheduler.sequences:
            if not any(other.writes for other in self.scheduler.sequences):
                assert (
                    not sequence.window or len(sequence.window_blocks) <= blocks_for(sequence.window - 1) + 1
                )
                assert not sequence.state or len(sequence.state.spares) == sequence.state.users - 1
        for pager in self.memory.pagers:
            held = sum(part.bytes_of(part.resident) + part.kv_bytes for part in parts if part.pager is pager)
            assert pager.ledger.used_bytes == held + pager.scratch_bytes == pager.device.allocated
            assert pager.busy_kv_bytes == sum(piece.size for piece in in_use if piece.tenant.pager is pager)
        host = self.memory.host
        assert host.used_bytes == sum(part.spilled_bytes for part in parts) <= host.budget_bytes


def _held(sequence):
    states = (
        [sequence.state, *sequence.state.spares, *(w.state for w in sequence.writes)]
        if sequence.state
        else []
    )
    return [*sequence.kv_blocks, *sequence.window_blocks, *states]


def _next_token(tokens):
    return digest(tokens) % 3
