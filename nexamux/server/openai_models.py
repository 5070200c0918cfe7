"""`GET /v1/models` and `GET /v1/models/{name}`."""

import asyncio

from aiohttp import web

from nexamux.engine.model import Model
from nexamux.server.bodies import json_response
from nexamux.server.service import Service


async def list_models(service: Service, http: web.Request) -> web.Response:
    await service.refresh()
    files = [_describe(entry.name, entry.model) for entry in service.engine.catalog.entries]
    aliases = [
        _describe(name, entry.model) | {"alias_of": entry.name} for name, entry in service.roster.aliases()
    ]
    return json_response({"object": "list", "data": files + aliases})


async def show_model(service: Service, http: web.Request) -> web.Response:
    served = await asyncio.to_thread(service.roster.resolve, http.match_info["name"])
    alias = {"alias_of": served.model.name} if "alias_of" in served.profile else {}
    return json_response(_describe(served.name, served.model) | alias)


def _describe(name: str, model: Model | None) -> dict[str, object]:
    """There is no model until the file's header has been read."""
    details = {"created": int(model.file.modified), "context_length": model.context_length} if model else {}
    return {"id": name, "object": "model", "created": 0, "owned_by": "nexamux", **details}
