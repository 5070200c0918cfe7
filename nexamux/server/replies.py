"""Carries events from the engine thread to a handler. Every protocol reads its replies from here."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from nexamux.engine.engine import Engine
from nexamux.engine.request import Event, Failed, Finished, PromptScored, Request, Score, Token
from nexamux.errors import RequestError
from nexamux.server.prompts import Prompts


@dataclass(slots=True)
class Piece:
    """What one request has produced since it was last read."""

    index: int  # of the request
    first: bool
    prompt_scores: Sequence[Score] = ()
    tokens: list[Token] = field(default_factory=list)
    finished: Finished | None = None

    @property
    def text(self) -> str:
        text = "".join([token.text for token in self.tokens])
        return text + self.finished.text if self.finished else text


class Replies:
    """The answers to the requests of one HTTP call.

    Waking the event loop takes a core from the kernels. So it is woken once for however many events
    are waiting, and for a reply that isn't streamed, only at the end.
    """

    def __init__(self, count: int, streamed: bool) -> None:
        self.finished: dict[int, Finished] = {}
        self._count = count
        self._streamed = streamed
        self._started: set[int] = set()
        self._events: deque[tuple[int, Event]] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._waking = False
        self._closed = False

    @property
    def done(self) -> bool:
        return len(self.finished) == self._count

    def emit(self, index: int, event: Event) -> None:
        """Called on the engine thread."""
        self._events.append((index, event))
        if (self._streamed or isinstance(event, Finished | Failed)) and not (self._waking or self._closed):
            self._waking = True
            self._loop.call_soon_threadsafe(self._arrived.set)

    def close(self) -> None:
        self._closed = True

    async def read(self) -> list[Piece]:
        """Streamed, whatever has arrived; otherwise, all of every reply. A failed one raises its error."""
        pieces: dict[int, Piece] = {}
        while not (self.done or (self._streamed and pieces)):
            await self._arrived.wait()
            self._arrived.clear()
            # Cleared before the queue is emptied, so that no event is left without a wake-up.
            self._waking = False
            while self._events:
                self._add(pieces, *self._events.popleft())
        return [pieces[index] for index in sorted(pieces)]

    def _add(self, pieces: dict[int, Piece], index: int, event: Event) -> None:
        if index not in pieces:
            pieces[index] = Piece(index, first=index not in self._started)
            self._started.add(index)
        match event:
            case Token():
                pieces[index].tokens.append(event)
            case PromptScored():
                pieces[index].prompt_scores = event.scores
            case Finished():
                pieces[index].finished = self.finished[index] = event
            case Failed():
                raise event.error


@contextmanager
def generate(
    engine: Engine, prompts: Prompts, requests: Sequence[Request], streamed: bool
) -> Iterator[Replies]:
    """Submits the requests. However the block is left, none of them runs on."""
    replies = Replies(len(requests), streamed)
    with ExitStack() as stack:
        stack.callback(replies.close)
        try:
            for index, request in enumerate(requests):
                stack.callback(
                    engine.submit(prompts.served.model, request, partial(replies.emit, index)).cancel
                )
        except RequestError as error:
            if error.field == "prompt":
                error.field = prompts.field
            raise
        yield replies
