"""The daemon's life: open the port and the device, serve, and stop on a signal."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

from nexamux.backends.select import open_device
from nexamux.cli.settings import Settings
from nexamux.engine.engine import Engine
from nexamux.server.access import Access
from nexamux.server.app import start_server
from nexamux.server.listener import listen, url_of
from nexamux.sizes import format_bytes
from nexamux.status import Status

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    paths = settings.model_paths()
    with listen(settings.host, settings.port, has_key=bool(settings.api_key.strip())) as listener:
        asyncio.run(_serve(settings, paths, listener))


async def _serve(settings: Settings, paths: Sequence[Path], listener: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    access = Access(settings.api_key, [settings.host, *settings.allow_host], settings.allow_origin)
    device = open_device(settings.backend, settings.budget, settings.threads)
    with Engine(device, paths, settings.context, settings.speculate) as engine:
        _log_start(engine.status(), paths)
        server = await start_server(engine, access, listener)
        # What is loaded by now lives for ever, and a collection that walked it would pause every stream.
        gc.freeze()
        log.info("Listening on %s", url_of(listener))
        await stop.wait()
        log.info("Stopping.")
    # The engine has failed what was running. The server outlives it to tell those clients.
    await server.cleanup()


def _log_start(status: Status, paths: Sequence[Path]) -> None:
    for device in status.devices:
        log.info("Running on %s, with a budget of %s.", device.name, format_bytes(device.budget_bytes))
    log.info("Models in %s: %d.", ", ".join(map(str, paths)), len(status.models))
    if not status.models:
        log.info("Add a GGUF file there, or try: nexamux pull HuggingFaceTB/SmolLM2-135M-Instruct")
