"""The daemon's life: open the port and the device, serve, and reload or stop on a signal."""

import asyncio
import gc
import logging
import resource
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from nexamux.backends.select import open_devices
from nexamux.cli import notify
from nexamux.cli.reloading import Reloader, access_for
from nexamux.cli.settings import Settings
from nexamux.cli.signals import Signals
from nexamux.engine.engine import Engine
from nexamux.engine.header_reader import HeaderReader
from nexamux.engine.roster import Roster
from nexamux.engine.watching import watching
from nexamux.server.access import is_loopback
from nexamux.server.app import start_server
from nexamux.server.listener import listen, url_of
from nexamux.server.service import Service
from nexamux.sizes import format_bytes

if TYPE_CHECKING:
    from nexamux.cluster.cluster import Cluster

log = logging.getLogger(__name__)


def serve(settings: Settings, reread: Callable[[], Settings]) -> None:
    # Each model and each client holds a file open, and the usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    paths, keys = settings.model_paths(), settings.api_keys()
    with listen(settings.host, settings.port, has_key=bool(keys)) as listener:
        asyncio.run(_serve(settings, reread, paths, keys, listener))


async def _serve(
    settings: Settings,
    reread: Callable[[], Settings],
    paths: Sequence[Path],
    keys: list[str],
    listener: socket.socket,
) -> None:
    signals = Signals()
    with ExitStack() as stack:
        cluster = await _join_cluster(settings, stack)
        devices = (
            cluster.selection(settings.split)
            if cluster
            else open_devices(
                settings.backend, settings.budget, settings.threads, settings.devices, settings.split
            )
        )
        engine = Engine(
            devices, paths, settings.context, settings.speculate, settings.host_budget, settings.kv_type
        )
        stack.enter_context(engine)
        roster = Roster(engine)
        headers = stack.enter_context(closing(HeaderReader(engine.catalog, roster.sync)))
        access = access_for(settings, keys, settings.host)
        service = Service(engine, roster, headers, access, settings.stream_keep_alive, settings.stuck_timeout)
        if cluster:
            service.nodes = cluster.statuses
            cluster.serve(engine)
            stack.callback(cluster.serve, None)
        # What is loaded by now lives for ever, and a collection that walked it would pause every stream.
        # Before the scan, since frozen garbage that held a model would keep its file open.
        gc.freeze()
        engine.catalog.scan()
        exposed = not is_loopback(listener.getsockname()[0])
        reloader = Reloader(service, settings, keys, reread, exposed)
        _log_start(engine, paths)
        server = await start_server(service, listener)
        stack.enter_context(watching(reloader.places, reloader.check))
        headers.catch_up()
        await _run(service, reloader, signals, url_of(listener))
        await _drain(service, reloader.settings.stop_timeout, signals)
        # Off the loop, so that a signal can still end a daemon whose engine is stuck.
        await asyncio.to_thread(stack.close)
    # The engine has failed what was running. The server outlives it to tell those clients.
    await server.cleanup()


async def _join_cluster(settings: Settings, stack: ExitStack) -> "Cluster | None":
    if not settings.cluster:
        return None
    from nexamux.cli.nodes import terms_of
    from nexamux.cluster.opening import open_cluster

    # Off the main thread, where Ray would take SIGTERM for itself.
    cluster = await asyncio.to_thread(stack.enter_context, open_cluster(settings.cluster, terms_of(settings)))
    log.info("Joined the cluster at %s.", cluster.head)
    return cluster


async def _run(service: Service, reloader: Reloader, signals: Signals, url: str) -> None:
    """Returns at the first signal to stop."""

    def summary() -> str:
        counts = f"Models: {len(service.engine.catalog.entries)}. Requests: {service.drain.running}."
        return " ".join([f"Serving {url}.", counts, *service.config_problems])

    async def reload_on_request() -> None:
        while await signals.reload.wait():
            signals.reload.clear()
            notify.reloading()
            try:
                await asyncio.to_thread(reloader.check, asked=True)
            except Exception:
                log.exception("Reloading failed.")
            notify.ready(summary())

    notify.ready(summary())
    log.info("Listening on %s", url)
    await _until(signals.stop, reload_on_request(), notify.feed_watchdog(service.trouble, summary))


async def _until(event: asyncio.Event, *chores: Coroutine[None, None, None]) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(chore) for chore in chores]
        await event.wait()
        for task in tasks:
            task.cancel()


async def _drain(service: Service, seconds: float, signals: Signals) -> None:
    status = "Stopping."
    if service.drain.running and not signals.hurry.is_set():
        status += f" Running requests have {seconds:g} s to finish; a second signal ends them now."
    waits = [asyncio.create_task(service.drain.finish()), asyncio.create_task(signals.hurry.wait())]
    notify.stopping(seconds, status)
    log.info("%s", status)
    await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    if service.drain.running:
        log.warning("Requests cut short: %d.", service.drain.running)


def _log_start(engine: Engine, paths: Sequence[Path]) -> None:
    in_use = [device for device in engine.status().devices if device.budget_bytes]
    for index, device in enumerate(in_use):
        role = "Also using" if index else "Running on"
        log.info("%s %s, with a budget of %s.", role, device.name, format_bytes(device.budget_bytes))
    log.info("Models in %s: %d.", ", ".join(map(str, paths)), len(engine.catalog.entries))
    if not engine.catalog.entries:
        log.info("Add a GGUF file there, or try: nexamux pull HuggingFaceTB/SmolLM2-135M-Instruct")
