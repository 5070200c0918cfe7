"""Starts Ray nodes on this machine. A supervisor holds them, and ends them when we end, however we do."""

import ipaddress
import socket
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from nexamux.cluster.address import Address
from nexamux.cluster.settings import NodeSettings, to_text
from nexamux.errors import NexaMuxError

_CONNECT_SECONDS = 5


class NodeOrder(msgspec.Struct):
    name: str
    settings: NodeSettings | None  # None for a daemon's own node, which offers no devices
    cpus: Sequence[int] = ()


class Order(msgspec.Struct):
    own_ip: str
    head: Address
    is_head: bool  # the first node is, and a port of 0 is any free one
    nodes: Sequence[NodeOrder]


class Started(msgspec.Struct):
    head: str = ""
    folder: str = ""  # of the first node
    problem: str = ""


class Processes:
    def __init__(self, order: Order) -> None:
        """Returns at once."""
        # A session of its own keeps Ctrl-C from Ray, and marks every process that Ray starts.
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "nexamux.cluster.supervisor", to_text(order)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def started(self) -> Started:
        assert self._supervisor.stdout
        line = self._supervisor.stdout.readline()
        started = msgspec.json.decode(line, type=Started) if line else Started(problem="Ray did not start.")
        if started.problem:
            raise NexaMuxError(started.problem)
        return started

    def wait(self) -> None:
        """Until the first node stops."""
        self._supervisor.wait()

    def close(self) -> None:
        self._supervisor.communicate()


def route_to(head: Address) -> tuple[str, Address]:
    """This machine's address as the head sees it, and the head's in numbers."""
    try:
        with socket.create_connection((head.host, head.port), _CONNECT_SECONDS) as connection:
            return connection.getsockname()[0], Address(connection.getpeername()[0], head.port)
    except OSError as error:
        reason = error.strerror or "it did not answer"
        raise NexaMuxError(f"There is no cluster to be reached at {head}: {reason}.") from None


def own_address(wanted: Address) -> Address:
    """In numbers, having checked that a head can listen there."""
    try:
        family, *_, where = socket.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(where[0]).is_unspecified:
            raise NexaMuxError(f"Other machines can't call {wanted.host}; give this one's own address.")
        socket.create_server(where, family=family).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise NexaMuxError(f"The head can't listen on {wanted}: {reason}.") from None
    return Address(str(where[0]), wanted.port)
