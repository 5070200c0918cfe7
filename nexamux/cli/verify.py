"""`nexamux verify`."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import exp, log
from statistics import fmean

import numpy as np

from nexamux.backends.device import Device
from nexamux.backends.opencl.discovery import find_devices
from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.backends.select import open_device, open_devices
from nexamux.cli import defaults
from nexamux.cli.library import Folders, locate, opened
from nexamux.cli.progress import progress_bar
from nexamux.cli.settings import Positive
from nexamux.cli.terminal import printable
from nexamux.engine.catalog import Entry
from nexamux.engine.engine import Engine
from nexamux.engine.model import Model
from nexamux.engine.request import PromptScored, Request, Sampling, Token
from nexamux.errors import NexaMuxError
from nexamux.memory.fit import smallest_budget
from nexamux.sizes import format_bytes
from nexamux.text.tokenizer import load_tokenizer
from nexamux.weights.file import ModelFile
from nexamux.weights.receipt import digest_of

_PROMPTS = (
    "The river rose all night, and by morning the people of the village had carried their beds, their "
    "books and their animals up the hill. When the sun came out, they looked down and saw that",
    "def average(numbers):\n    total = 0\n    for number in numbers:\n        total +=",
    "Monday, Tuesday, Wednesday, Thursday,",
)
_REPLY_TOKENS = 12
# A fourth prompt passes the model's window by this much. Devices are compared on so much of a prompt's end.
_PAST_WINDOW_TOKENS = 2 * KV_BLOCK_TOKENS
_WIDEST_WINDOW = 4096  # a wider one would take too long to pass
# The mean gap between log-probabilities. Rounding to int8 alone gives up to about 0.1.
_TOLERANCE = 0.25
_LEAST_COSINE = 0.999
_VERDICTS = {True: "ok", False: "FAILED", None: "note"}


@dataclass(frozen=True, slots=True)
class _Reply:
    tokens: list[int]  # the prompt's, then the generated
    logprobs: list[float]  # of each but the first


def verify(
    model: str,
    /,
    *,
    models: Folders = (),
    backend: defaults.Backend = "auto",
    threads: Positive | None = None,
) -> None:
    """Check a model on this machine: fixed prompts on each device, with room and in a tiny budget.

    Parameters
    ----------
    model
        A GGUF file, or a name that `nexamux list` shows.
    backend
        `auto` tries every OpenCL device, `opencl` also fails if there is none, and `cpu` tries none.
    threads
        As for nexamuxd.
    """
    failures = 0
    for passed, check, finding in _checks(locate(model, models), backend, threads):
        print(printable(f"{_VERDICTS[passed]:<8}{check}: {finding}"), flush=True)
        failures += passed is False
    if failures:
        raise NexaMuxError(f"{failures} of the checks failed.")


def _checks(
    entry: Entry, backend: defaults.Backend, threads: int | None
) -> Iterator[tuple[bool | None, str, str]]:
    """Each is whether it passed, if it can fail, what was checked, and what was found."""
    count = 0 if backend == "cpu" else max(len(find_devices()), backend == "opencl")
    cards = [f"opencl:{index}" for index in range(count)]

    def open_one(name: str, budget: int | None) -> Device:
        return open_devices("auto", budget, threads, [name]).devices[0]

    with opened(cpu := open_device("cpu", None, threads), entry) as (engine, model):
        yield from _check_digests(model.file)
        if model.pooling:
            yield from _embedding_checks(entry, engine, model, cards, open_one)
            return
        prompts = _prompts(model)
        replies = _replies(engine, model, prompts)
        surprise = -fmean(replies[0].logprobs[: len(prompts[0]) - 1])
        if surprise < log(model.vocabulary) * 2 / 3:
            yield True, cpu.name, f"it predicts English, with a perplexity of {exp(surprise):.1f}"
        else:
            yield None, cpu.name, "it predicts English little better than chance; the file may be damaged"
        yield _check_paging(
            entry, partial(open_one, "cpu"), _tiny_budget(cpu, model, replies), prompts, replies
        )

        for card in cards:
            try:
                with opened(device := open_one(card, None), entry) as there:
                    replies = _replies(*there, prompts)
                    budget = _tiny_budget(device, there[1], replies)
                # The CPU scores the card's own tokens, since rounding may rightly change a close choice.
                scored = [_reply(engine, model, reply.tokens, 0).logprobs for reply in replies]
                gap = _largest_gap(prompts, replies, scored)
                finding = f"its log-probabilities are {gap:.3f} from the CPU's, where {_TOLERANCE} is allowed"
                yield gap <= _TOLERANCE, device.name, finding
                yield _check_paging(entry, partial(open_one, card), budget, prompts, replies)
            except NexaMuxError as error:
                yield False, card, str(error)
    if backend == "auto" and not cards:
        yield None, "OpenCL", "there is no driver, so only the CPU was checked"


def _prompts(model: Model) -> list[list[int]]:
    encode, window = load_tokenizer(model.file).encode, model.program.window
    prompts = list(map(encode, _PROMPTS))
    if 0 < window <= _WIDEST_WINDOW:
        length = window + _PAST_WINDOW_TOKENS
        # It never repeats itself, so no token is so certain as to hide a fault.
        text = "".join(
            f"On day {day}, {day * day % 97} boats passed the bridge. " for day in range(length // 8)
        )
        prompts.append(encode(text)[:length])
    return [prompt[: max(2, model.context_limit - _REPLY_TOKENS - 1)] for prompt in prompts]


def _embedding_checks(
    entry: Entry,
    engine: Engine,
    model: Model,
    cards: list[str],
    open_one: Callable[[str, int | None], Device],
) -> Iterator[tuple[bool, str, str]]:
    texts = [load_tokenizer(model.file).encode_document(text, model.context_limit) for text in _PROMPTS]

    def vectors_on(name: str, budget: int | None) -> tuple[np.ndarray, Device, int]:
        with opened(device := open_one(name, budget), entry) as (there, same_model):
            tiny = smallest_budget(device, same_model.program, max(map(len, texts)))
            return np.array(there.vectors(same_model, texts)), device, tiny

    expected = np.array(engine.vectors(model, texts))
    for name in ("cpu", *cards):
        try:
            roomy, device, budget = vectors_on(name, None)
            if name != "cpu":
                lengths = np.linalg.norm(roomy, axis=1) * np.linalg.norm(expected, axis=1)
                cosine = float(((roomy * expected).sum(axis=1) / lengths).min())
                finding = f"its cosine with the CPU's vectors is {cosine:.4f}; {_LEAST_COSINE} is needed"
                yield cosine >= _LEAST_COSINE, device.name, finding
            same = np.array_equal(vectors_on(name, budget)[0], roomy)
            finding = "every vector is the same" if same else "the vectors change"
            yield same, f"{device.name} in {format_bytes(budget, True)}", finding
        except NexaMuxError as error:
            yield False, name, str(error)


def _check_digests(file: ModelFile) -> Iterator[tuple[bool, str, str]]:
    for part in file.parts:
        if expected := digest_of(part.path):
            with part.path.open("rb") as data:
                same = hashlib.file_digest(data, "sha256").hexdigest() == expected
            yield same, part.path.name, f"its SHA-256 is {'' if same else 'not '}the one that was pulled"


def _check_paging(
    entry: Entry,
    open_with: Callable[[int], Device],
    budget: int,
    prompts: list[list[int]],
    roomy: list[_Reply],
) -> tuple[bool, str, str]:
    with opened(device := open_with(budget), entry) as there:
        same = _replies(*there, prompts) == roomy
    finding = "every token and log-probability is the same" if same else "the replies change"
    return same, f"{device.name} in {format_bytes(budget, True)}", finding


def _tiny_budget(device: Device, model: Model, replies: list[_Reply]) -> int:
    return smallest_budget(device, model.program, max(len(reply.tokens) for reply in replies))


def _largest_gap(prompts: list[list[int]], replies: list[_Reply], scored: list[list[float]]) -> float:
    """Prompts and generated tokens take different kernels, so each kind has its own mean."""
    in_prompts: list[float] = []
    generated: list[float] = []
    for prompt, reply, logprobs in zip(prompts, replies, scored, strict=True):
        gaps = [abs(ours - theirs) for ours, theirs in zip(reply.logprobs, logprobs, strict=True)]
        in_prompts += gaps[: len(prompt)][-_PAST_WINDOW_TOKENS:]
        generated += gaps[len(prompt) :]
    return max(fmean(in_prompts), fmean(generated or [0]))


def _replies(engine: Engine, model: Model, prompts: list[list[int]]) -> list[_Reply]:
    replies = []
    with progress_bar(f"Running on {model.device.name}", "prompts") as advance:
        for prompt in prompts:
            replies.append(_reply(engine, model, prompt, _REPLY_TOKENS))
            advance(len(replies), len(prompts))
    return replies


def _reply(engine: Engine, model: Model, prompt: list[int], most: int) -> _Reply:
    reply, greedy = _Reply(list(prompt), []), Sampling(temperature=0)
    request = Request(prompt, greedy, most, ignore_eos=True, top_logprobs=0, score_prompt=True)
    for event in engine.complete(model, request):
        if isinstance(event, PromptScored):
            reply.logprobs.extend(score.logprob for score in event.scores)
        elif isinstance(event, Token) and event.score:
            reply.tokens.append(event.id)
            reply.logprobs.append(event.score.logprob)
    return reply
