import gc
import os
import re
import shutil
import signal
import time
from concurrent.futures import Future
from dataclasses import astuple
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from nexamux.backends.select import Selection, open_device
from nexamux.engine.engine import Engine
from nexamux.engine.options import ModelOptions
from nexamux.engine.request import PromptScored, Request, Sampling, Token
from nexamux.errors import ModelError, RequestError
from nexamux.memory.fit import smallest_budget
from nexamux.sizes import MIB, parse_budget
from tests import reference
from tests.daemon import wait_until
from tests.memory.world import speed
from tests.model_files import write_tiny_model
from tests.running import Reply

PROMPT = list(b"One budget holds whichever layers are worth holding.")
SEEDED = {"sampling": Sampling(seed=1), "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        write_tiny_model(folder / f"{name}.gguf", seed=seed, layers=12, kv_heads=1)
    return folder


def serve(folder, budget, backend="cpu", threads=None, **options):
    return Engine(open_device(backend, budget, threads), [folder], **options)


def by_name(engine):
    engine.catalog.refresh()
    return {model.name: model for model in engine.status().models}


def test_text_is_the_same_at_any_budget_and_thread_count(folder, backend):
    with serve(folder, 64 * MIB, backend) as engine:
        expected = Reply(engine, "a", PROMPT, max_tokens=10, **SEEDED).tokens()
        model = engine.catalog.find("a")
        least, size = smallest_budget(model.device, model.program, 64), model.file.size
    assert len(set(expected)) > 5
    for budget, threads in ((least, None), (least + size // 2, 1)):
        with serve(folder, budget, backend, threads) as engine:
            assert Reply(engine, "a", PROMPT, max_tokens=10, **SEEDED).tokens() == expected
            assert engine.status().devices[0].evicted_bytes > 0


def test_text_is_the_same_alone_batched_and_paused(tmp_path, backend):
    folder = tmp_path
    for seed, name in enumerate("ab"):
        write_tiny_model(folder / f"{name}.gguf", seed=seed, layers=2, kv_heads=1)

    def submit(engine, index):
        return Reply(engine, "ab"[index % 2], PROMPT[: 5 + 9 * index], max_tokens=45, **SEEDED)

    with serve(folder, 64 * MIB, backend) as engine:
        alone = [submit(engine, index).tokens() for index in range(5)]
    with serve(folder, 64 * MIB, backend) as engine:
        assert [reply.tokens() for reply in [submit(engine, index) for index in range(5)]] == alone
        model = engine.catalog.find("a")
        tight = smallest_budget(model.device, model.program, 128)  # the five need 352 tokens of KV
    for host_budget in (0, 64 * MIB):  # a paused reply's KV is rebuilt, or comes back
        with serve(folder, tight, backend, host_budget=host_budget) as engine:
            assert [reply.tokens() for reply in [submit(engine, index) for index in range(5)]] == alone


def test_the_least_recently_used_model_gives_only_what_is_needed(folder):
    size = (folder / "a.gguf").stat().st_size
    with serve(folder, 3 * size) as engine:
        for name in "abac":
            Reply(engine, name, PROMPT[:4], max_tokens=2).tokens()
        models, model = by_name(engine), engine.catalog.find("b")
        assert models["a"].resident_bytes == models["a"].weight_bytes
        assert models["c"].resident_bytes == models["c"].weight_bytes
        assert 0 < models["b"].resident_bytes < models["b"].weight_bytes
        assert 3 * size - engine.status().devices[0].peak_bytes < max(model.parts[0].unit_bytes)


def test_a_model_larger_than_the_budget_pages_only_what_does_not_fit(folder, backend):
    budget = (folder / "a.gguf").stat().st_size * 3 // 4
    with serve(folder, budget, backend) as engine:
        Reply(engine, "a", [1], max_tokens=2, **SEEDED).tokens()
        before = engine.status().devices[0]
        Reply(engine, "a", [1], max_tokens=10, **SEEDED).tokens()
        after, status, model = engine.status().devices[0], by_name(engine)["a"], engine.catalog.find("a")
    assert after.paged_in_bytes - before.paged_in_bytes == 10 * (status.weight_bytes - status.resident_bytes)
    room = budget - after.scratch_bytes - model.parts[0].costs.kv_block_bytes
    assert status.resident_bytes > room - 2 * max(model.parts[0].unit_bytes)


def test_a_budget_too_small_names_the_smallest_that_would_do(folder, backend):
    with (
        serve(folder, 200 << 10, backend) as engine,
        pytest.raises(RequestError, match="too small") as caught,
    ):
        Reply(engine, "a", PROMPT, max_tokens=2)
    smallest = parse_budget(re.search(r"this prompt is ([\d.]+ \w+)", str(caught.value))[1])
    with serve(folder, smallest, backend) as engine:
        assert len(Reply(engine, "a", PROMPT, max_tokens=2, **SEEDED).tokens()) == 2
    with serve(folder, smallest * 9 // 10, backend) as engine, pytest.raises(RequestError):
        Reply(engine, "a", PROMPT, max_tokens=2)


def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_refused(folder):
    with Engine(open_device("cpu", 64 * MIB, None), [folder], context=60) as engine:
        reply = Reply(engine, "a", PROMPT, **SEEDED)
        assert len(reply.tokens()) == 60 - len(PROMPT)
        assert reply.seen[-1].reason == "length"
        with pytest.raises(RequestError, match=r"has 60 tokens.* is 60"):
            Reply(engine, "a", [1] * 60)


def test_prompt_scores_match_the_reference_across_chunks(folder):
    logits = reference.logits(folder / "a.gguf", PROMPT)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(PROMPT) - 1), PROMPT[1:]]
    with serve(folder, 2 * MIB) as engine:
        reply = Reply(engine, "a", PROMPT, max_tokens=0, top_logprobs=1, score_prompt=True)
        assert reply.tokens() == []
    assert isinstance(reply.seen[0], PromptScored)
    assert [score.logprob for score in reply.seen[0].scores] == pytest.approx(expected, abs=0.15)


def test_a_cancelled_request_stops_running(folder):
    with serve(folder, 64 * MIB) as engine:
        reply = Reply(engine, "a", PROMPT, **SEEDED)
        assert isinstance(reply.next_event(), Token)
        reply.generation.cancel()
        wait_until(lambda: not reply.generation.kv_blocks)
        assert len(reply.generation.tokens) < by_name(engine)["a"].context_length


def cut_short(path, folder):
    os.truncate(path, 8192)


def overwrite(path, folder):
    with path.open("r+b") as file:
        file.write((folder / "b.gguf").read_bytes())


@pytest.mark.parametrize("damage", [cut_short, overwrite])
def test_a_file_changed_in_mid_reply_fails_that_reply_alone(folder, tmp_path, backend, damage):
    path = shutil.copy(folder / "a.gguf", tmp_path / "a.gguf")
    shutil.copy(folder / "c.gguf", tmp_path)
    with serve(tmp_path, 64 * MIB, backend) as engine:
        expected = Reply(engine, "c", PROMPT, max_tokens=5, **SEEDED).tokens()
        events = []

        def damage_after_first_token(event):
            if not events:
                damage(path, folder)
            events.append(event)

        generation = engine.submit(
            engine.catalog.find("a"), Request(PROMPT, **SEEDED), damage_after_first_token
        )
        wait_until(lambda: generation.over and len(events) == 2)
        assert isinstance(events[1].error, ModelError)
        assert Reply(engine, "c", PROMPT, max_tokens=5, **SEEDED).tokens() == expected
        shutil.copy(folder / "c.gguf", path)
        assert Reply(engine, "a", PROMPT, max_tokens=5, **SEEDED).tokens() == expected


def test_a_file_cut_short_under_the_kernels_is_survived(folder, tmp_path):
    path = shutil.copy(folder / "a.gguf", tmp_path / "a.gguf")
    with serve(tmp_path, 64 * MIB) as engine:
        model = engine.catalog.find("a")
        # The embedding comes first in the file, so the step gets as far as the mapped layers.
        first_layer = model.file.tensors["blk.0.attn_q.weight"].offset
        events = []
        engine.submit(
            model, Request(PROMPT, **SEEDED), lambda e: (os.truncate(path, first_layer), events.append(e))
        )
        wait_until(lambda: len(events) == 2)
        assert "cut short" in str(events[1].error)


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_guessing_saves_steps_and_changes_nothing(folder, backend, temperature):
    check_guessing(folder, backend, temperature)


@pytest.mark.parametrize("family", ["qwen35", "gemma3"])
def test_so_it_does_with_a_state_or_a_window(tmp_path, family):
    check_guessing(write_tiny_model(tmp_path / "a.gguf", family), "cpu", 0.6)


def check_guessing(folder, backend, temperature):
    # With two tokens to choose from, the text repeats itself often, but not always.
    sampling = Sampling(temperature=temperature, seed=2, logit_bias={65: 30.0, 66: 30.0})
    results = []
    for speculate in (False, True):
        with Engine(open_device(backend, 64 * MIB, None), [folder], speculate=speculate) as engine:
            runner, steps = engine.catalog.find("a").parts[0].runner, []
            runner.begin = lambda step, begin=runner.begin, steps=steps: (steps.append(step), begin(step))
            reply = Reply(engine, "a", PROMPT, max_tokens=90, sampling=sampling, top_logprobs=2)
            reply.tokens()
            results.append((reply.seen, len(steps)))
    (plain, plain_steps), (guessed, guessed_steps) = results
    assert guessed == plain
    assert guessed_steps < plain_steps - 10


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_spilled_prompt_comes_back_and_gives_the_same_scores(folder, backend, kv_type):
    def ask(name):
        reply = Reply(engine, name, PROMPT * 2, max_tokens=4, top_logprobs=2, **SEEDED)
        reply.tokens()
        return reply.seen[:-1], reply.seen[-1].cached_tokens

    with serve(folder, 3 * MIB // 2, backend, kv_type=kv_type) as engine:
        cold, cached_tokens = ask("a")
        assert cached_tokens == ask("b")[1] == 0
        assert by_name(engine)["a"].spilled_bytes > 0 == by_name(engine)["a"].resident_bytes
        assert ask("a") == (cold, 2 * len(PROMPT) - 1)


def test_a_pin_stays_and_pins_that_cannot_fit_are_refused_with_the_sum(folder, backend):
    with serve(folder, (folder / "a.gguf").stat().st_size * 7 // 4, backend) as engine:
        a, b = engine.catalog.find("a"), engine.catalog.find("b")
        engine.configure({a: ModelOptions(pin=True)})
        with pytest.raises(RequestError, match=r"a [\d.]+ MiB \+ b [\d.]+ MiB \+ .* = [\d.]+ MiB, but"):
            engine.configure({b: ModelOptions(pin=True, priority=3)})
        Reply(engine, "b", PROMPT, max_tokens=2).tokens()
        models = by_name(engine)
        assert models["a"].resident_bytes == models["a"].weight_bytes
        assert (models["b"].pinned, models["b"].priority) == (False, 0)


def test_an_idle_model_gives_everything_back_and_keeps_its_conversation(folder, backend):
    with serve(folder, 64 * MIB, backend) as engine:
        model = engine.catalog.find("a")
        engine.preload(model)
        assert by_name(engine)["a"].resident_bytes == model.weight_bytes
        engine.unload(model)
        assert engine.status().devices[0].used_bytes == 0
        engine.configure({model: ModelOptions(ttl=0.05)})
        Reply(engine, "a", PROMPT, max_tokens=2).tokens()
        wait_until(lambda: engine.status().devices[0].used_bytes == 0)
        reply = Reply(engine, "a", PROMPT, max_tokens=2)
        reply.tokens()
        assert reply.seen[-1].cached_tokens == len(PROMPT) - 1


def test_a_deleted_file_is_closed(folder, tmp_path):
    path = shutil.copy(folder / "a.gguf", tmp_path / "a.gguf")

    def held():
        gc.collect()
        return any(str(path) in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())

    with serve(tmp_path, 64 * MIB) as engine:
        Reply(engine, "a", PROMPT, max_tokens=2).tokens()
        path.unlink()
        assert held()
        engine.catalog.refresh()
        wait_until(lambda: not held())


def test_requests_go_on_while_another_model_is_loaded(folder, monkeypatch):
    monkeypatch.setattr("nexamux.engine.loader._SLICE_SECONDS", 0)
    with serve(folder, 64 * MIB) as engine:
        loading, seen = engine.catalog.find("b"), set()
        request = Request(PROMPT, **SEEDED)
        engine.submit(engine.catalog.find("a"), request, lambda _: seen.add(loading.resident_bytes))
        engine.preload(loading)
    assert len(seen) > 5


def test_a_pin_made_while_kv_fills_the_budget_is_loaded_afterwards(folder):
    with serve(folder, (folder / "a.gguf").stat().st_size * 5 // 4) as engine:
        pinned = engine.catalog.find("b")
        reply = Reply(engine, "a", PROMPT * 5, **SEEDED)
        reply.next_event()
        engine.configure({pinned: ModelOptions(pin=True)})
        assert len(reply.tokens()) == 512 - 5 * len(PROMPT)
        wait_until(lambda: pinned.resident_bytes == pinned.weight_bytes)


def test_a_listener_that_raises_ends_only_its_own_request(folder):
    with serve(folder, 64 * MIB) as engine:
        engine.submit(engine.catalog.find("a"), Request(PROMPT), lambda _: 1 / 0)
        assert len(Reply(engine, "a", PROMPT, max_tokens=3, **SEEDED).tokens()) == 3


def test_a_library_that_takes_sigbus_over_does_not_keep_it(folder, tmp_path):
    """LLVM does, when an OpenCL driver first compiles."""
    with serve(folder, 64 * MIB) as engine:
        Reply(engine, "a", PROMPT, max_tokens=1).tokens()
    signal.signal(signal.SIGBUS, signal.SIG_DFL)
    test_a_file_cut_short_under_the_kernels_is_survived(folder, tmp_path)


def test_a_held_reply_gives_its_kv_to_a_younger_one_and_resumes_with_the_same_text(folder):
    with serve(folder, 64 * MIB) as engine:
        expected = Reply(engine, "a", PROMPT, max_tokens=10, **SEEDED).tokens()
        model = engine.catalog.find("a")
        tight = smallest_budget(model.device, model.program, 64)
    with serve(folder, tight) as engine:
        events, submitted = [], Future()

        def stall_once(event):
            submitted.result().held = not events
            events.append(event)

        request = Request(PROMPT, max_tokens=10, **SEEDED)
        submitted.set_result(held := engine.submit(engine.catalog.find("a"), request, stall_once))
        assert len(Reply(engine, "b", PROMPT, max_tokens=10, **SEEDED).tokens()) == 10
        wait_until(lambda: engine.stuck_seconds == 0)
        assert (len(events), held.kv_blocks) == (1, [])
        held.held = False
        engine.wake()
        wait_until(lambda: len(events) == 11)
    assert [event.id for event in events[:-1]] == expected


def test_time_tokens_and_page_ins_are_accounted_for(folder):
    with serve(folder, 64 * MIB) as engine:
        began = time.monotonic()
        reply = Reply(engine, "a", PROMPT, max_tokens=10, **SEEDED)
        reply.tokens()
        parts = astuple(reply.generation.timing)
        assert min(parts) > 0
        assert sum(parts) <= time.monotonic() - began
        wait_until(lambda: by_name(engine)["a"].generated_tokens == 10)
        model, (page_in,) = by_name(engine)["a"], engine.status().page_ins
    assert model.prefilled_tokens == len(PROMPT)
    assert min(model.prefill_speed, model.decode_speed) > 0
    assert (page_in.model, page_in.bytes) == ("a", model.weight_bytes)
    assert set(model.unit_tiers) == {"device"}


def test_a_thread_that_hangs_shows_as_stuck(folder):
    with serve(folder, 64 * MIB) as engine:
        entered, freed = Event(), Event()
        engine.submit(
            engine.catalog.find("a"), Request(PROMPT, max_tokens=1), lambda _: (entered.set(), freed.wait())
        )
        entered.wait()
        assert 0 < engine.stuck_seconds < engine.stuck_seconds
        freed.set()
        wait_until(lambda: engine.stuck_seconds == 0)


def test_a_time_to_keep_replaces_the_ttl_until_the_model_is_unloaded(folder):
    with serve(folder, 64 * MIB) as engine:
        model = engine.catalog.find("a")
        engine.configure({model: ModelOptions(ttl=1000)})
        engine.preload(model)
        engine.keep_for(model, float("inf"))
        wait_until(lambda: by_name(engine)["a"].expires_in is None)
        engine.keep_for(model, 0)
        wait_until(lambda: engine.status().devices[0].used_bytes == 0)
        engine.preload(model)
        assert 500 < by_name(engine)["a"].expires_in <= 1000


def test_a_reply_that_outgrows_its_device_moves_and_keeps_its_text(folder, monkeypatch):
    monkeypatch.setattr("nexamux.engine.placer.FIRST_CONTEXT", 64)
    monkeypatch.setattr("nexamux.engine.placer._REPLY_TOKENS", 8)
    with serve(folder, 64 * MIB, threads=1) as engine:
        expected = Reply(engine, "a", PROMPT, max_tokens=120, **SEEDED).tokens()
        model = engine.catalog.find("a")
        tight = smallest_budget(model.device, model.program, 128)
    devices = [open_device("cpu", tight, 1) for _ in range(2)]
    with Engine(Selection(devices, [speed(1e11, 1e12), speed(1e8, 1e8)]), [folder]) as engine:
        reply = Reply(engine, "a", PROMPT, max_tokens=120, **SEEDED)
        assert reply.tokens() == expected
        assert len(by_name(engine)["a"].placements) == 2
        assert by_name(engine)["a"].prefilled_tokens == 2 * len(PROMPT)
