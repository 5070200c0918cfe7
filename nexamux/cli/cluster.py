"""`nexamux cluster`."""

import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

import msgspec
from cyclopts import App, Parameter

from nexamux.cli.daemon import parse_settings
from nexamux.cli.nodes import node_settings, terms_of
from nexamux.cli.settings import Settings, check_variables
from nexamux.cli.status_page import describe_link
from nexamux.cli.terminal import log_to_stderr, printable
from nexamux.cluster.address import Address, Local, parse_address, parse_cluster
from nexamux.cluster.environment import require_ray, set_up_ray, shared_token
from nexamux.cluster.processes import NodeOrder, Order, Processes, own_address, route_to
from nexamux.errors import NexaMuxError
from nexamux.sizes import format_bytes

log = logging.getLogger(__name__)

app = App(name="cluster", help="Start, join or check a cluster of machines.")

_FLAGS = "--models --budget --host-budget --cache-budget --backend --devices --threads --config".split()  # noqa: SIM905
_Flags = Annotated[
    str,
    Parameter(allow_leading_hyphen=True, help=f"Any of nexamuxd's {', '.join(_FLAGS)}."),
]
_Name = Annotated[
    str, Parameter(show_default=False, help="What the status calls this node. By default the machine's name.")
]


@app.command
def start(*arguments: _Flags, name: _Name = "") -> None:
    """Run a new cluster's head, which is also its first node: start ADDRESS [FLAGS].

    ADDRESS is this machine's on a private network, with an optional port.
    """
    address, settings = _read(arguments)
    if not address:
        raise NexaMuxError("Give this machine's address, as in: nexamux cluster start 10.0.0.1")
    head = own_address(parse_address(address, smallest_port=0))
    set_up_ray(shared_token(create=True))
    _run(Order(head.host, head, True, [_node(name, settings)]))


@app.command
def join(*arguments: _Flags, name: _Name = "") -> None:
    """Offer this machine to a cluster until stopped: join ADDRESS [FLAGS].

    ADDRESS is the head's, by default the `cluster` setting.
    """
    address, settings = _read(arguments)
    if isinstance(head := _cluster(address, settings), Local):
        raise NexaMuxError("Give the head's address: local:N belongs to the daemon that starts it.")
    set_up_ray(shared_token())
    _run(Order(*route_to(head), False, [_node(name, settings)]))


@app.command
def check(*arguments: _Flags, json: bool = False) -> None:
    """Show each node's reach, version, budgets and link speed, loading no model: check ADDRESS [FLAGS].

    ADDRESS is the head's, by default the `cluster` setting. It fails unless every node can be used.

    Parameters
    ----------
    json
        Print the same as JSON.
    """
    from nexamux.cluster.opening import open_cluster

    address, settings = _read(arguments)
    with open_cluster(_cluster(address, settings), terms_of(settings, measure=False)) as cluster:
        nodes = [
            (msgspec.structs.replace(member.status), list(member.devices)) for member in cluster.members()
        ]
    fields = ("name", "backend", "budget_bytes", "host_budget_bytes", "notice")
    if json:
        listed = [
            msgspec.structs.asdict(node) | {"devices": [{f: getattr(d, f) for f in fields} for d in devices]}
            for node, devices in nodes
        ]
        print(msgspec.json.format(msgspec.json.encode({"head": cluster.head, "nodes": listed}).decode()))
    for node, devices in [] if json else nodes:
        lines = [f"{node.name} ({node.address}): {node.state}, NexaMux {node.version or 'unknown'}"]
        lines += [f"  {line}" for line in describe_link(node)]
        for device in devices:
            sizes = f"{format_bytes(device.budget_bytes)}, host {format_bytes(device.host_budget_bytes)}"
            lines.append(f"  {device.name}: budget {sizes}")
        lines += [f"  ! {notice}" for notice in (node.notice, *(d.notice for d in devices)) if notice]
        print("\n".join(map(printable, lines)))
    if unusable := [node.name for node, _ in nodes if node.state != "up"]:
        raise NexaMuxError(f"Not every node can be used: {', '.join(unusable)}.")
    if not nodes:
        raise NexaMuxError(f"The cluster at {cluster.head} has no nodes.")


def _read(arguments: Sequence[str]) -> tuple[str, Settings]:
    """The address, and the rest as the daemon reads it, with its variables and its config file."""
    log_to_stderr("%(asctime)s %(levelname)s %(message)s")
    has_address = bool(arguments) and not arguments[0].startswith("-")
    for word in arguments:
        if word.startswith("--") and (flag := word.partition("=")[0]) not in _FLAGS:
            raise NexaMuxError(f"{flag} is not a node's flag; those are {', '.join(_FLAGS)}.")
    check_variables()
    settings = parse_settings(arguments[has_address:])
    require_ray()
    return arguments[0] if has_address else "", settings


def _cluster(address: str, settings: Settings) -> Address | Local:
    if where := parse_cluster(address) if address else settings.cluster:
        return where
    raise NexaMuxError("Give the head's address, or set `cluster` in the config file.")


def _node(name: str, settings: Settings) -> NodeOrder:
    if settings.models:
        settings.model_paths()  # refuses one that isn't there
    return NodeOrder(printable(name.strip()) or socket.gethostname(), node_settings(settings))


def _run(order: Order) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with closing(Processes(order)) as processes:
        started = processes.started()
        log.info(
            "Node %s is in the cluster at %s. Ray's logs are in %s.",
            order.nodes[0].name,
            started.head,
            started.folder,
        )
        if order.is_head:
            log.info("On each other machine, with the same token: nexamux cluster join %s", started.head)
        processes.wait()
    raise NexaMuxError("This node has stopped: Ray has failed here, or the head has gone.")
