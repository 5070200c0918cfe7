"""The routes, and the HTTP server that answers them."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from nexamux.engine.engine import Engine
from nexamux.server import limits
from nexamux.server.access import Access
from nexamux.server.bodies import json_response
from nexamux.server.errors import answer_errors
from nexamux.server.openai_chat import chat_completions
from nexamux.server.openai_completions import completions
from nexamux.server.openai_models import list_models, show_model

# For scanning folders and spelling out scores. Few, because each thread keeps a heap of its own.
_BLOCKING_THREADS = 2
_FAREWELL_SECONDS = 2


async def health(http: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def status(engine: Engine, http: web.Request) -> web.Response:
    await asyncio.to_thread(engine.catalog.refresh)
    return json_response(engine.status())


def make_app(engine: Engine, access: Access) -> web.Application:
    app = web.Application(middlewares=[answer_errors, access.guard], client_max_size=limits.BODY_BYTES)
    app.on_response_prepare.append(access.add_cors_headers)
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/status", partial(status, engine)),
            web.get("/v1/models", partial(list_models, engine)),
            web.get("/v1/models/{name:.+}", partial(show_model, engine)),
            web.post("/v1/chat/completions", partial(chat_completions, engine)),
            web.post("/v1/completions", partial(completions, engine)),
        ]
    )
    return app


async def start_server(engine: Engine, access: Access, listener: socket.socket) -> web.AppRunner:
    """Serves until the runner's `cleanup`."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS, "blocking"))
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    # Cancelling the handler of a client that has left is what cancels its generations.
    runner = web.AppRunner(
        make_app(engine, access),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=_FAREWELL_SECONDS,
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
    return runner


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with the offending line, which may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
