"""`GET /v1/models` and `GET /v1/models/{name}`."""

import asyncio

from aiohttp import web

from nexamux.engine.engine import Engine
from nexamux.engine.model import Model
from nexamux.server.bodies import json_response


async def list_models(engine: Engine, http: web.Request) -> web.Response:
    await asyncio.to_thread(engine.catalog.refresh)
    return json_response({"object": "list", "data": [_describe(model) for model in engine.catalog.models]})


async def show_model(engine: Engine, http: web.Request) -> web.Response:
    return json_response(_describe(await asyncio.to_thread(engine.catalog.find, http.match_info["name"])))


def _describe(model: Model) -> dict[str, object]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.file.modified),
        "owned_by": "nexamux",
        "context_length": model.context_length,
    }
