"""Gets this process into a cluster. It joins as a node with no devices, so any machine will do."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import msgspec

from nexamux.backends import linux
from nexamux.backends.select import CPU_HOST_SHARE, RAM_SHARE
from nexamux.cluster.address import Address, Local
from nexamux.cluster.environment import new_token, require_ray, set_up_ray, shared_token
from nexamux.cluster.processes import NodeOrder, Order, Processes, route_to
from nexamux.cluster.settings import NodeSettings, Terms
from nexamux.sizes import Share

if TYPE_CHECKING:
    from nexamux.cluster.cluster import Cluster

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


@contextmanager
def open_cluster(where: Address | Local, terms: Terms) -> Iterator["Cluster"]:
    """Yields once each node that is there now has been greeted."""
    require_ray()
    front = NodeOrder(f"{socket.gethostname()} (daemon)", None)
    if isinstance(where, Local):
        # A token that is given lets more nodes join.
        set_up_ray(shared_token() if os.environ.get("RAY_AUTH_TOKEN", "").strip() else new_token())
        order = Order(
            _LOOPBACK, Address(_LOOPBACK, 0), True, [front, *_local_nodes(where.nodes, terms.settings)]
        )
    else:
        set_up_ray(shared_token())
        order = Order(*route_to(where), False, [front])
    with closing(Processes(order)) as processes:
        from nexamux.cluster.cluster import Cluster  # imports Ray, while its nodes start

        with closing(Cluster(processes.started(), terms)) as cluster:
            cluster.wait_for_nodes()
            yield cluster


def _local_nodes(count: int, settings: NodeSettings) -> list[NodeOrder]:
    """They divide the cores, and any share of the memory."""
    cores = linux.physical_cores()
    if count > len(cores):
        log.warning("The %d nodes share %d cores, so they will slow one another.", count, len(cores))
    each = max(len(cores) // count, 1)

    def divided(size: int | Share) -> int | Share:
        return Share(size.fraction / count) if isinstance(size, Share) else size

    own = msgspec.structs.replace(
        settings,
        budget=divided(settings.budget or RAM_SHARE),
        host_budget=divided(CPU_HOST_SHARE if settings.host_budget is None else settings.host_budget),
    )
    starts = (index * each % len(cores) for index in range(count))
    return [NodeOrder(f"local-{index}", own, cores[at : at + each]) for index, at in enumerate(starts, 1)]
