"""From a model's name and a prompt to token ids. All of it blocks, so threads do it."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, wraps
from typing import ParamSpec

from nexamux.engine.model import Model
from nexamux.engine.roster import Roster, Served
from nexamux.errors import RequestError
from nexamux.server import limits
from nexamux.text.chat import encode_chat
from nexamux.text.tokenizer import Tokenizer, load_tokenizer

Arguments = ParamSpec("Arguments")

# Apart from the loop's own threads, so that long prompts never hold up `/status`.
_THREADS = ThreadPoolExecutor(2, "prompts")


@dataclass(frozen=True, slots=True)
class Prompts:
    served: Served
    tokenizer: Tokenizer
    tokens: Sequence[Sequence[int]]  # one list for each prompt
    field: str  # of the body, to blame for an error in them


def _in_a_thread(work: Callable[Arguments, Prompts]) -> Callable[Arguments, Coroutine[None, None, Prompts]]:
    @wraps(work)
    async def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Prompts:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, partial(work, *args, **kwargs))

    return run


@_in_a_thread
def encode_prompts(roster: Roster, name: str, prompts: Sequence[str | list[int]]) -> Prompts:
    served = roster.resolve(name)
    _check_length(served.model, max((len(p) for p in prompts if isinstance(p, str)), default=0), "prompt")
    tokenizer = load_tokenizer(served.model.file)
    tokens = [tokenizer.encode(p) if isinstance(p, str) else p for p in prompts]
    return Prompts(served, tokenizer, tokens, "prompt")


@_in_a_thread
def encode_messages(
    roster: Roster,
    name: str,
    messages: Sequence[Mapping[str, str]],
    template_options: Mapping[str, bool | int | str],
) -> Prompts:
    served = roster.resolve(name)
    _check_length(served.model, sum(len(message["content"]) for message in messages), "messages")
    tokenizer = load_tokenizer(served.model.file)
    tokens = encode_chat(served.model.file, tokenizer, messages, template_options)
    return Prompts(served, tokenizer, [tokens], "messages")


def _check_length(model: Model, characters: int, field: str) -> None:
    if characters > limits.prompt_characters(model.context_length):
        message = (
            f"The prompt has {characters} characters, far more than fit in "
            f"{model.name}'s usable context of {model.context_length} tokens."
        )
        raise RequestError(message, field, "context_length_exceeded")
