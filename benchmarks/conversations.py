"""Scripted chats, and a client that times them through any server's `/v1/chat/completions`."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from random import Random

from benchmarks.measuring import PLAIN_TOKEN

# Each is one token, so a text's length is known without a tokenizer.
_WORDS = ["the", "of", "and", "to", "in", "is", "for", "on", "with", "time", "day", "work", "water", "house"]
MARKUP_TOKENS = 5  # what ChatML adds to a message

Connect = Callable[[], HTTPConnection]


@dataclass(frozen=True)
class Turn:
    model: str
    messages: list[dict[str, str]]
    reply_tokens: int


@dataclass(frozen=True)
class Served:
    first_token_seconds: float
    seconds: float
    prompt_tokens: int


def conversation(rng: Random, model: str, opening: int, question: int, reply: int) -> Iterator[Turn]:
    """Lengths are in tokens. The history holds scripted replies, so every server gets the same prompts."""

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(_WORDS, k=tokens))}

    # The system message takes what the question and the markup leave of the opening.
    history = [message("system", max(opening - question - 3 * MARKUP_TOKENS, 1))]
    while True:
        history.append(message("user", question))
        yield Turn(model, history.copy(), reply)
        history.append(message("assistant", reply))


def serve(connect: Connect, turn: Turn) -> Served:
    """Nothing is parsed until the reply ends, since this process shares the cores."""
    body = {"model": turn.model, "messages": turn.messages, "max_tokens": turn.reply_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"ignore_eos": True, "logit_bias": {PLAIN_TOKEN: 100}}  # Ollama ignores both
    with closing(connect()) as connection:
        started = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        lines = [(time.perf_counter() - started, line) for line in response if line.startswith(b"data: {")]
    *chunks, (seconds, last) = [(at, json.loads(line[6:])) for at, line in lines]
    if last.get("usage", {}).get("completion_tokens") != turn.reply_tokens:
        raise RuntimeError(f"{turn.model} did not write {turn.reply_tokens} tokens; it ended with {last}.")
    arrivals = [at for at, chunk in chunks if chunk["choices"][0]["delta"].get("content")]
    if not arrivals:
        raise RuntimeError(f"{turn.model} wrote only tokens without text, so there is nothing to time.")
    return Served(arrivals[0], seconds, last["usage"]["prompt_tokens"])
