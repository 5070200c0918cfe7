"""`POST /v1/completions`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from aiohttp import web

from nexamux.engine.request import Request
from nexamux.errors import RequestError
from nexamux.server import limits
from nexamux.server.bodies import not_supported, read_body
from nexamux.server.openai_answer import Json, answer
from nexamux.server.openai_logprobs import CompletionLogprobs
from nexamux.server.openai_options import UNSUPPORTED, Options, TopLogprobs
from nexamux.server.prompts import Prompts, encode_prompts
from nexamux.server.replies import Piece
from nexamux.server.service import Service


class CompletionBody(Options, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int = 1


async def completions(service: Service, http: web.Request) -> web.StreamResponse:
    body = await read_body(http, CompletionBody, UNSUPPORTED)
    if body.best_of > body.n:
        raise not_supported("best_of")
    given = _each_prompt(body.prompt)
    if len(given) * body.n > limits.CHOICES:
        message = f"The number of prompts times `n` is {len(given) * body.n}; the most is {limits.CHOICES}."
        raise RequestError(message, "prompt" if body.n == 1 else "n")
    prompts = await encode_prompts(service.roster, body.model, given)
    return await answer(http, service, body, _CompletionRoute(body, given, prompts))


def _each_prompt(prompt: str | list[int | str | list[int]]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds <= {int}:
        return [cast(list[int], prompt)]
    if int in kinds:
        raise RequestError("`prompt` mixes token ids with whole prompts.", "prompt")
    return cast(list[str | list[int]], prompt)


class _CompletionRoute:
    id_prefix = "cmpl"
    kind = "text_completion"

    def __init__(self, body: CompletionBody, given: Sequence[str | list[int]], prompts: Prompts) -> None:
        self._body = body
        self._given = given
        self._scored = body.logprobs is not None
        self._logprobs = defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(prompts.tokenizer))
        self.prompts = prompts
        score_prompt = body.echo and self._scored
        self.requests: Sequence[Request] = [
            replace(
                body.request(tokens, draw, prompts.served.profile),
                top_logprobs=body.logprobs,
                score_prompt=score_prompt,
            )
            for tokens in prompts.tokens
            for draw in range(body.n)
        ]

    def tokens_to_spell(self, piece: Piece) -> int:
        return len(self._echoed(piece)) + (len(piece.tokens) if self._scored else 0)

    def choices(self, piece: Piece) -> list[Json]:
        text, echoed, logprobs = piece.text, self._echoed(piece), None
        if echoed:
            given = self._given[piece.index // self._body.n]
            echo = given if isinstance(given, str) else self.prompts.tokenizer.decode(given)
            self._logprobs[piece.index].align(echoed, echo)
            text = echo + text
        if self._scored:
            # Nothing comes before a prompt's first token, so it has no score.
            scored = list(zip(echoed, [None, *piece.prompt_scores], strict=True)) if echoed else []
            scored += [(token.id, token.score) for token in piece.tokens]
            logprobs = self._logprobs[piece.index].describe(scored)
        reason = piece.finished and piece.finished.reason
        if not (text or logprobs or reason):
            return []
        return [{"index": piece.index, "text": text, "logprobs": logprobs, "finish_reason": reason}]

    def _echoed(self, piece: Piece) -> Sequence[int]:
        return self.requests[piece.index].prompt if self._body.echo and piece.first else ()
