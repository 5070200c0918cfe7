"""`GET /health`, `/status` and `/metrics`."""

import asyncio
from contextlib import suppress
from copy import deepcopy
from typing import Annotated

import msgspec
from aiohttp import web

from nexamux.engine.names import printable
from nexamux.errors import RequestError
from nexamux.server.accounts import current_tallies
from nexamux.server.bodies import json_response
from nexamux.server.service import Service
from nexamux.status import Alias

_LONGEST_WAIT_SECONDS = 2
_Wait = Annotated[float, msgspec.Meta(ge=0, le=_LONGEST_WAIT_SECONDS)]


async def health(http: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def status(service: Service, http: web.Request) -> web.Response:
    try:
        wait = msgspec.convert(http.query.get("wait", _LONGEST_WAIT_SECONDS), _Wait, strict=False)
    except msgspec.ValidationError:
        raise RequestError(f"`wait` takes 0 to {_LONGEST_WAIT_SECONDS} seconds.", "wait") from None
    if wait:
        with suppress(TimeoutError):
            await asyncio.wait_for(service.refresh(), wait)
    report = service.engine.status()
    report.nodes = service.nodes()
    report.aliases = [Alias(name, entry.name) for name, entry in service.roster.aliases()]
    report.unread = sum(entry.unread for entry in service.engine.catalog.entries)
    report.problems = [printable(text) for text in service.config_problems + service.roster.problems]
    return json_response(report)


async def metrics(service: Service, http: web.Request) -> web.Response:
    report = service.engine.status()
    report.nodes = service.nodes()
    tallies = deepcopy(current_tallies(service, http))

    def render() -> bytes:
        from nexamux.server.metrics import Snapshot  # many daemons are never scraped

        return Snapshot(report, tallies).render()

    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=await asyncio.to_thread(render), headers=headers)
