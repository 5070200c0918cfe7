"""What the routes work with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf

from aiohttp import web
from aiohttp.typedefs import Handler

from nexamux.engine.engine import Engine
from nexamux.engine.header_reader import HeaderReader
from nexamux.engine.roster import Roster
from nexamux.server.access import Access
from nexamux.server.drain import Drain
from nexamux.server.errors import HttpError
from nexamux.status import NodeStatus

_PATIENCE_SECONDS = 2


@dataclass(slots=True)
class Service:
    engine: Engine
    roster: Roster
    headers: HeaderReader
    drain: Drain = field(default_factory=Drain, kw_only=True)
    nodes: Callable[[], list[NodeStatus]] = field(default=list, kw_only=True)  # of a cluster
    # An edit of the config file may replace the rest.
    access: Access
    keep_alive_seconds: float  # 0 is off
    stuck_timeout_seconds: float = 0  # 0 is off
    config_problems: list[str] = field(default_factory=list)

    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every request passes through here."""
        if request.path == "/health" and (problem := self.trouble()):
            raise HttpError(503, problem, "engine_stuck")
        return await self.access.guard(request, partial(self.drain.guard, handler=handler))

    def trouble(self) -> str | None:
        """Why only a restart would help, if that is so."""
        seconds = self.engine.stuck_seconds
        if seconds == inf:
            return "The engine has died."
        if 0 < self.stuck_timeout_seconds < seconds:
            return f"The engine has made no progress for {seconds:.0f} s."
        return None

    async def refresh(self) -> None:
        """Finds new files, but waits only briefly for their headers: there may be hundreds."""
        await asyncio.to_thread(self.engine.catalog.scan)
        if any(entry.unread for entry in self.engine.catalog.entries):
            reading = asyncio.wrap_future(self.headers.catch_up())
            await asyncio.wait([reading], timeout=_PATIENCE_SECONDS)
