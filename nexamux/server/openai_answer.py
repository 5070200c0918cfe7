"""Runs a completion and sends it in OpenAI's envelope, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Protocol

import msgspec
from aiohttp import web

from nexamux.engine.request import Request
from nexamux.server.errors import report
from nexamux.server.openai_options import Options
from nexamux.server.prompts import Prompts
from nexamux.server.replies import Piece, Replies, generate
from nexamux.server.service import Service

Json = dict[str, object]

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}
# Spelling out more tokens than this would hold up other streams, so a thread does it.
_TOKENS_ON_THE_LOOP = 64


class Route(Protocol):
    """What differs between the two completion routes."""

    id_prefix: str
    kind: str  # the envelope's `object`
    prompts: Prompts
    requests: Sequence[Request]

    def choices(self, piece: Piece) -> list[Json]:
        """The whole reply's one choice; or, in a stream, the choice of each chunk to send for `piece`."""

    def tokens_to_spell(self, piece: Piece) -> int: ...


async def answer(http: web.Request, service: Service, options: Options, route: Route) -> web.StreamResponse:
    with generate(service.engine, route.prompts, route.requests, options.stream) as replies:
        writer = _Writer(options, route, replies, service.keep_alive_seconds)
        # Headers wait for a token or a keep-alive, so that an early failure gets its proper status.
        data = await writer.next_bytes()
        if not options.stream:
            return web.Response(body=data, content_type="application/json")
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(http)
            while not replies.done:
                await response.write(data)
                try:
                    data = await writer.next_bytes()
                except Exception as error:
                    data = _event(report(error))
                    break
            await response.write_eof(data)
        return response


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class _Writer:
    def __init__(self, options: Options, route: Route, replies: Replies, keep_alive_seconds: float) -> None:
        self._patience = keep_alive_seconds if options.stream and keep_alive_seconds else None
        self._options = options
        self._route = route
        self._replies = replies
        self._envelope: Json = {
            "id": f"{route.id_prefix}-{token_hex(12)}",
            "object": route.kind,
            "created": int(time.time()),
            "model": route.prompts.served.name,
        }

    async def next_bytes(self) -> bytes:
        try:
            async with asyncio.timeout(self._patience):
                pieces = await self._replies.read()
        except TimeoutError:
            return b": keep-alive\n\n"
        encode = self._events if self._options.stream else self._whole
        if sum(map(self._route.tokens_to_spell, pieces)) > _TOKENS_ON_THE_LOOP:
            return await asyncio.to_thread(encode, pieces)
        return encode(pieces)

    def _whole(self, pieces: Sequence[Piece]) -> bytes:
        choices = [choice for piece in pieces for choice in self._route.choices(piece)]
        return self._wrap(choices=choices, usage=self._usage())

    def _events(self, pieces: Sequence[Piece]) -> bytes:
        events = [self._wrap(choices=[choice]) for piece in pieces for choice in self._route.choices(piece)]
        if self._replies.done:
            if self._options.include_usage:
                events.append(self._wrap(choices=[], usage=self._usage()))
            events.append(b"[DONE]")
        return b"".join(map(_event, events))

    def _wrap(self, **fields: object) -> bytes:
        return msgspec.json.encode(self._envelope | fields)

    def _usage(self) -> Json:
        """A prompt counts once, however many replies were drawn from it."""
        finished = self._replies.finished
        prompt_tokens = sum(map(len, self._route.prompts.tokens))
        completion_tokens = sum(reply.completion_tokens for reply in finished.values())
        cached_tokens = sum(finished[i].cached_tokens for i in range(0, len(finished), self._options.n))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
