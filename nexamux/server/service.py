"""What the routes work with."""

import asyncio
from dataclasses import dataclass, field

from nexamux.engine.engine import Engine
from nexamux.engine.header_reader import HeaderReader
from nexamux.engine.roster import Roster
from nexamux.server.access import Access

_PATIENCE_SECONDS = 2


@dataclass(slots=True)
class Service:
    engine: Engine
    roster: Roster
    headers: HeaderReader
    # An edit of the config file may replace the rest.
    access: Access
    keep_alive_seconds: float  # 0 is off
    config_problems: list[str] = field(default_factory=list)

    async def refresh(self) -> None:
        """Finds new files, but waits only briefly for their headers: there may be hundreds."""
        await asyncio.to_thread(self.engine.catalog.scan)
        if any(entry.unread for entry in self.engine.catalog.entries):
            reading = asyncio.wrap_future(self.headers.catch_up())
            await asyncio.wait([reading], timeout=_PATIENCE_SECONDS)
