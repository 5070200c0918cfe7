"""The daemon's life: open the port and the device, serve, and stop on a signal."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from nexamux.backends.select import open_device
from nexamux.cli.reloading import Reloader, access_for
from nexamux.cli.settings import Settings
from nexamux.engine.engine import Engine
from nexamux.engine.header_reader import HeaderReader
from nexamux.engine.roster import Roster
from nexamux.engine.watching import watching
from nexamux.server.access import is_loopback
from nexamux.server.app import start_server
from nexamux.server.listener import listen, url_of
from nexamux.server.service import Service
from nexamux.sizes import format_bytes

log = logging.getLogger(__name__)


def serve(settings: Settings, reread: Callable[[], Settings]) -> None:
    # Each model and each client holds a file open, and the usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    paths = settings.model_paths()
    with listen(settings.host, settings.port, has_key=bool(settings.api_key.strip())) as listener:
        asyncio.run(_serve(settings, reread, paths, listener))


async def _serve(
    settings: Settings, reread: Callable[[], Settings], paths: Sequence[Path], listener: socket.socket
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    device = open_device(settings.backend, settings.budget, settings.threads)
    engine = Engine(
        device, paths, settings.context, settings.speculate, settings.host_budget, settings.kv_type
    )
    with ExitStack() as stack:
        stack.enter_context(engine)
        roster = Roster(engine)
        headers = stack.enter_context(closing(HeaderReader(engine.catalog, roster.sync)))
        service = Service(
            engine, roster, headers, access_for(settings, settings.host), settings.stream_keep_alive
        )
        engine.catalog.scan()
        reloader = Reloader(service, settings, reread, exposed=not is_loopback(listener.getsockname()[0]))
        _log_start(engine, paths)
        server = await start_server(service, listener)
        stack.enter_context(watching(reloader.places, reloader.check))
        headers.catch_up()
        # What is loaded by now lives for ever, and a collection that walked it would pause every stream.
        gc.freeze()
        log.info("Listening on %s", url_of(listener))
        await stop.wait()
        log.info("Stopping.")
    # The engine has failed what was running. The server outlives it to tell those clients.
    await server.cleanup()


def _log_start(engine: Engine, paths: Sequence[Path]) -> None:
    for device in engine.status().devices:
        log.info("Running on %s, with a budget of %s.", device.name, format_bytes(device.budget_bytes))
    log.info("Models in %s: %d.", ", ".join(map(str, paths)), len(engine.catalog.entries))
    if not engine.catalog.entries:
        log.info("Add a GGUF file there, or try: nexamux pull HuggingFaceTB/SmolLM2-135M-Instruct")
