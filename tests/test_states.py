"""Real models with windows and states, through the engine and the daemon."""

from itertools import count

import pytest

from nexamux.backends.select import open_device
from nexamux.engine.engine import Engine
from nexamux.engine.request import Sampling
from nexamux.errors import DeviceFullError
from nexamux.memory.fit import smallest_budget
from nexamux.sizes import MIB
from nexamux.text.tokenizer import load_tokenizer
from tests.daemon import running_daemon
from tests.model_files import write_tiny_model
from tests.running import Reply

NAMES = ("qwen35", "lfm2", "gemma3", "mistral")
PROMPT = list(b"A window serves only the positions just past it, and a state only its own. " * 2)
SEEDED = {"sampling": Sampling(seed=1), "ignore_eos": True}
# As Qwen3.5's does, it opens the reply with something that it leaves out of history.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n[?]\n{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in NAMES:
        write_tiny_model(folder / f"{name}.gguf", name, metadata={"tokenizer.chat_template": TEMPLATE})
    write_tiny_model(folder / "large.gguf", layers=24, kv_heads=1)
    return folder


def serve(path, budget, **options):
    return Engine(open_device("cpu", budget, 1), [path], **options)


@pytest.mark.parametrize("name", NAMES)
def test_scores_are_the_same_alone_batched_paused_and_in_the_smallest_budget(folder, name):
    def submit(engine, length):
        return Reply(engine, name, PROMPT[-length:], max_tokens=40, top_logprobs=1, **SEEDED)

    def events(reply):
        reply.tokens()
        return reply.seen[:-1]

    path, lengths = folder / f"{name}.gguf", (20, 60, 110)
    with serve(path, 64 * MIB) as engine:
        alone = [events(submit(engine, length)) for length in lengths]
        model = engine.catalog.find(name)
        least = smallest_budget(model.device, model.program, 150)
    for budget, host_budget in ((least, 0), (least * 9 // 8, 64 * MIB)):
        with serve(path, budget, host_budget=host_budget) as engine:
            assert list(map(events, [submit(engine, length) for length in lengths])) == alone
            assert engine.status().devices[0].peak_bytes <= budget


@pytest.mark.parametrize("name", ["qwen35", "mistral"])
def test_a_scored_prompt_is_read_from_its_start_whatever_is_stored(folder, name):
    with serve(folder / f"{name}.gguf", 4 * MIB) as engine:
        plain = Reply(engine, name, PROMPT[:100], max_tokens=1, top_logprobs=0, **SEEDED)
        reply = Reply(
            engine, name, PROMPT[:100] + plain.tokens(), max_tokens=0, top_logprobs=0, score_prompt=True
        )
        reply.tokens()
    assert reply.seen[0].scores[99:] == [plain.seen[0].score]
    assert reply.seen[-1].cached_tokens == 0


def test_a_reply_that_a_stop_string_trimmed_resumes_from_its_last_full_block(folder):
    sampling = Sampling(seed=1, logit_bias=dict.fromkeys(range(65, 91), 100.0))
    with serve(folder / "lfm2.gguf", 64 * MIB) as engine:
        tokens = Reply(engine, "lfm2", PROMPT[:20], max_tokens=60, sampling=sampling).tokens()
        engine.catalog.find("lfm2").memory.kv.forget(engine.catalog.find("lfm2"))
        Reply(engine, "lfm2", PROMPT[:20], sampling=sampling, stop=[bytes(tokens[-4:]).decode()]).tokens()
        reply = Reply(engine, "lfm2", PROMPT[:20] + tokens[:-4] + PROMPT, max_tokens=1)
        reply.tokens()
    assert reply.seen[-1].cached_tokens == 64


def test_a_step_that_finds_the_device_full_after_it_wrote_the_state_changes_no_score(folder):
    with serve(folder / "qwen35.gguf", 64 * MIB) as engine:
        runner, steps = engine.catalog.find("qwen35").parts[0].runner, count()

        def finish(finish=runner.finish):
            if next(steps) in (24, 40):
                raise DeviceFullError("It is full.", 32 * MIB)
            return finish()

        runner.finish = finish
        replies = []
        for _ in range(2):
            replies.append(Reply(engine, "qwen35", PROMPT[:20], max_tokens=40, top_logprobs=0, **SEEDED))
            replies[-1].tokens()
        assert engine.status().devices[0].notice == "It is full."
    assert replies[0].seen == replies[1].seen


@pytest.fixture(scope="module")
def daemon(folder):
    options = ("--backend", "cpu", "--threads", 1, "--budget", "4MiB", "--host-budget", "64MiB")
    with running_daemon("--models", folder, *options) as daemon:
        yield daemon


def chat(daemon, name, messages, **options):
    body = {"model": name, "messages": messages, "max_tokens": 12, "seed": 1, "ignore_eos": True, **options}
    answer = daemon.call("/v1/chat/completions", body).json()
    usage = answer["usage"]
    texts = [choice["message"]["content"] for choice in answer["choices"]]
    return texts, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("name", NAMES)
def test_a_conversation_resumes_after_its_model_was_evicted_with_the_text_of_a_cold_run(folder, daemon, name):
    system = {"role": "system", "content": "ANSWER IN CAPITALS. " * 4}
    messages = [system, {"role": "user", "content": "WHICH STATES ARE WORTH KEEPING? " * 3}]
    [first], length, cached = chat(daemon, name, messages)
    assert cached == 0
    chat(daemon, "large", messages)
    assert daemon.model(name).spilled_bytes > 0 == daemon.model(name).resident_bytes

    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "GO ON."}]
    [second], _, cached = chat(daemon, name, messages)
    assert length - 40 < cached <= length - 4
    rendered = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    with serve(folder / f"{name}.gguf", 64 * MIB) as engine:
        tokenizer = load_tokenizer(engine.catalog.find(name).file)
        prompt = tokenizer.encode(f"{rendered}<|im_start|>assistant\n[?]\n")
        cold = Reply(engine, name, prompt, max_tokens=12, continues_text=False, **SEEDED)
        cold.tokens()
    assert second == "".join(part.text for event in cold.seen for part in event.parts)

    texts, _, cached = chat(daemon, name, [system, {"role": "user", "content": "ANOTHER? " * 9}], n=3)
    assert cached >= 64 and texts[0] != texts[1]
