"""Real Ray nodes on loopback, for tests and benchmarks."""

import re
import secrets
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.daemon import PATIENCE_SECONDS, command, environment, wait_until

TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}


def head_of(daemon):
    return re.search(r"Joined the cluster at (\S+)\.\n", daemon.log)[1]


def node(daemon, name):
    return next((node for node in daemon.status().nodes if node.name == name), None)


def wait_for_node(daemon, name, state):
    """And for the engine to have heard."""

    def has_happened():
        time.sleep(0.1)  # a wait may last seconds, and a status is dear
        status = daemon.status()
        in_use = any(device.node == name and device.budget_bytes for device in status.devices)
        found = [node for node in status.nodes if (node.name, node.state) == (name, state)]
        return in_use == (state == "up") and found

    return wait_until(has_happened)[0]


def raylet_of(pid, name):
    """The process that is the node, among those that `pid` started."""
    return next(p for p in psutil.Process(pid).children(True) if f"--node-name={name}" in _arguments(p))


def actor_of(pid, name):
    """The oldest, since `cluster check` starts one too."""
    actors = (p for p in raylet_of(pid, name).children() if "".join(_arguments(p)).startswith("ray::NexaMux"))
    return min(actors, key=psutil.Process.create_time)


def kill_node(pid, name):
    """As when its machine dies. An actor would outlive its raylet alone by some seconds."""
    raylet = raylet_of(pid, name)
    for process in [raylet, *raylet.children(True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _arguments(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


@contextmanager
def running_node(home, *arguments, env=None):
    """`nexamux cluster ARGUMENTS`. Yields its process, with the cluster's `head`."""
    home.mkdir(exist_ok=True)
    settings = TOKEN | {"XDG_CACHE_HOME": str(home / "cache")} | (env or {})
    with (home / "log").open("wb") as log:
        process = subprocess.Popen(
            command("nexamux", "cluster", *arguments), env=environment(home, settings), stderr=log
        )

    def head():
        assert process.poll() is None, (home / "log").read_text()
        return re.search(r"is in the cluster at (\S+)\. ", (home / "log").read_text())

    try:
        process.head = wait_until(head)[1]
        yield process
    finally:
        process.terminate()
        process.wait(PATIENCE_SECONDS)
