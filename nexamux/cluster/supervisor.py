"""The process that holds Ray's nodes on this machine until its input closes, or the first of them stops."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

import msgspec
import psutil
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError

from nexamux.cluster.processes import NodeOrder, Order, Started
from nexamux.cluster.settings import FRONT_LABEL, VARIABLE, from_text, to_text

_OBJECT_STORE_BYTES = 80 << 20  # about Ray's least. Nothing is put there, so it is never touched.
_LONGEST_FOLDER = 70  # a socket's whole path may have 107 bytes
_NO_AGENTS = [  # a raylet takes the last of a flag's values
    '--dashboard_agent_command=sh -c "exec sleep infinity"',
    '--runtime_env_agent_command=sh -c "exec sleep infinity"',
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
]


class _QuietNode(Node):
    def start_api_server(self, **_: object) -> None:
        """Even with no dashboard and no usage reporting, that server calls cloud metadata addresses."""


def _without_agents(start_process: Callable[..., Any]) -> Callable[..., Any]:
    """A raylet insists on agents for metrics, jobs and runtime environments. We use none of those, and they
    would cost two more Pythons and their ports. To Ray, a port of -1 is a service that is not in use."""

    def start(command: list[str], kind: str, *arguments: object, **options: object) -> Any:
        return start_process(command + _NO_AGENTS * (kind == "raylet"), kind, *arguments, **options)

    return start


def _start(order: Order, node: NodeOrder, folder: Path, head: str | None) -> Node:
    if node.cpus:
        os.sched_setaffinity(0, node.cpus)  # this thread's, which its children inherit
    parameters = RayParams(
        gcs_address=head,
        gcs_server_port=None if head else order.head.port,
        node_ip_address=order.own_ip,
        node_name=node.name,
        labels={FRONT_LABEL: "true"} if node.settings is None else {},
        env_vars={VARIABLE: to_text(node.settings)} if node.settings else {},
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},  # finding out about one calls a metadata address too
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=str(folder),
        raylet_socket_name=str(folder / "raylet"),
        plasma_store_socket_name=str(folder / "store"),
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    return _QuietNode(parameters, head=not head, shutdown_at_exit=False)


def _hold(order: Order, folder: Path, report: Callable[[Started], None]) -> None:
    first, *others = order.nodes
    # The kernel ends a node's processes with the thread that started them, so each thread stays.
    threads = [ThreadPoolExecutor(1) for _ in others]
    try:
        node = _start(order, first, folder / "0", None if order.is_head else str(order.head))
        starts = [
            thread.submit(_start, order, other, folder / str(number), node.gcs_address)
            for number, (thread, other) in enumerate(zip(threads, others, strict=True), 1)
        ]
        for start in starts:
            start.result()
    except AuthenticationError:
        problem = f"The cluster at {order.head} refused the token: it has another, or runs without one."
        report(Started(problem=problem))
    except Exception as error:
        report(Started(problem=f"Ray did not start: {' '.join(str(error).split())}"))
    else:
        report(Started(node.gcs_address, str(folder / "0")))
        node.all_processes["raylet"][0].process.wait()


def _end_session() -> None:
    """Ray's own shutdown is slow, and misses the processes that a raylet started."""
    while doomed := [process for process in psutil.process_iter() if _is_ours(process)]:
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()


def _is_ours(process: psutil.Process) -> bool:
    try:
        return os.getsid(process.pid) == os.getpid() != process.pid and process.status() != "zombie"
    except (OSError, psutil.Error):
        return False


def main() -> None:
    order = from_text(sys.argv[1], Order)
    services.start_ray_process = _without_agents(services.start_ray_process)
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="nexamux-ray-", dir=None if short else "/tmp"))
    ended: SimpleQueue[object] = SimpleQueue()

    parent = os.dup(1)
    with (folder / "supervisor.log").open("wb") as log:  # for what Ray prints
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    def report(started: Started) -> None:
        os.write(parent, msgspec.json.encode(started) + b"\n")

    def hold() -> None:
        try:
            _hold(order, folder, report)
        finally:
            ended.put(None)

    signal.signal(signal.SIGTERM, lambda *_: ended.put(None))
    Thread(target=hold, daemon=True).start()
    Thread(target=lambda: ended.put(os.read(0, 1)), daemon=True).start()
    ended.get()
    _end_session()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # threads may still be waiting for what is now gone


if __name__ == "__main__":
    main()
