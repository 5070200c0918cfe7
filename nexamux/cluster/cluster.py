"""Follows Ray's list of nodes, and tells the engine as their devices come and go."""

import logging
import re
from collections.abc import Sequence
from copy import copy
from threading import Event, RLock, Thread
from typing import Any, Protocol

import ray
from ray._private import worker
from ray.exceptions import RayError
from ray.job_config import JobConfig

from nexamux.backends.choice import parse_split
from nexamux.backends.device import Device
from nexamux.backends.probe import Speed
from nexamux.backends.select import Selection
from nexamux.cluster.member import Member
from nexamux.cluster.node_device import NodeDevice
from nexamux.cluster.processes import Started
from nexamux.cluster.settings import FRONT_LABEL, Terms
from nexamux.errors import DeviceError
from nexamux.status import NodeStatus

log = logging.getLogger(__name__)

_LISTING_SECONDS = 1.0
_MOST_DEPARTED = 32  # that stay in the status
_LONGEST_NAME = 100


class User(Protocol):
    def add_device(self, device: Device, speed: Speed) -> None: ...

    def remove_device(self, device: Device, reason: str) -> None: ...


class Cluster:
    def __init__(self, started: Started, terms: Terms) -> None:
        self.head = started.head
        self._terms = terms
        self._members: dict[str, Member] = {}  # by Ray's id
        self._departed: list[Member] = []
        self._changing = RLock()
        self._user: User | None = None
        self._in_use: set[NodeDevice] = set()
        self._refusals: set[str] = set()
        self._closing = Event()
        # It would print nodes' names and logs raw, about deaths that we report ourselves.
        worker.listen_error_messages = lambda *_: None
        # As a client job, or Ray would have the nodes import from our working folder.
        job = JobConfig(_client_job=True)
        ray.init(
            self.head,
            _temp_dir=started.folder,
            job_config=job,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
        self._lister = Thread(target=self._follow, name="nodes", daemon=True)
        self._list()
        self._lister.start()

    def wait_for_nodes(self) -> None:
        for member in self.members():
            member.settled.wait()

    def members(self) -> list[Member]:
        """Waits for nothing."""
        listed = [
            member for member in self._members.copy().values() if member.devices or not member.superseded
        ]
        return sorted([*listed, *self._departed], key=lambda member: _natural(member.status.name))

    def statuses(self) -> list[NodeStatus]:
        return [copy(member.status) for member in self.members()]

    def selection(self, split: Sequence[str]) -> Selection:
        """The devices that are up, in the order of their nodes' names."""
        speeds = self._speeds()
        if not speeds:
            reasons = [status.notice for status in self.statuses() if status.notice]
            raise DeviceError(" ".join([f"The cluster at {self.head} has no node to run on.", *reasons]))
        self._in_use = set(speeds)
        return Selection(
            list(speeds), list(speeds.values()), parse_split(split, len(speeds), "the cluster's devices")
        )

    def serve(self, user: User | None) -> None:
        """From now on it hears of every change since `selection`."""
        with self._changing:
            self._user = user
            self._reconcile()

    def close(self) -> None:
        self.serve(None)
        self._closing.set()
        self._lister.join()
        for member in self._members.values():
            member.leave("is no longer needed.")
        for member in [*self._members.values(), *self._departed]:
            member.join()
        ray.shutdown()

    def _speeds(self) -> dict[NodeDevice, Speed]:
        return {
            device: speed for member in self.members() for device, speed in member.devices.items() if speed
        }

    def _reconcile(self) -> None:
        with self._changing:
            if not self._user:
                return
            speeds = self._speeds()
            for device in self._in_use.difference(speeds):
                self._user.remove_device(device, device.link.reason)
            for device, speed in speeds.items():
                if device not in self._in_use:
                    self._user.add_device(device, speed)
            self._in_use = set(speeds)
            refusals = {status.notice or "" for status in self.statuses() if status.state == "refused"}
            for refusal in refusals - self._refusals:
                log.warning("%s It is not used.", refusal)
            self._refusals = refusals

    def _follow(self) -> None:
        while not self._closing.wait(_LISTING_SECONDS):
            try:
                self._list()
            except (RayError, OSError) as error:
                log.warning("The cluster's head at %s does not answer: %s", self.head, error)

    def _list(self) -> None:
        nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
        alive = {
            node["NodeID"]: node for node in nodes if node["Alive"] and FRONT_LABEL not in node["Labels"]
        }
        for node_id in self._members.keys() - alive.keys():
            self._members[node_id].leave("has left the cluster.")
            if not (member := self._members.pop(node_id)).superseded:
                self._departed = [*self._departed[1 - _MOST_DEPARTED :], member]
        for node_id in sorted(alive.keys() - self._members.keys()):
            status = NodeStatus(self._name_for(alive[node_id]), alive[node_id]["NodeManagerAddress"])
            self._members[node_id] = Member(node_id, status, self._terms, self._reconcile)
            self._reconcile()

    def _name_for(self, node: dict[str, Any]) -> str:
        """One that is restarted takes its name back, even before Ray has missed it. Others get their own."""
        name: str = (node["NodeName"].strip() or node["NodeManagerHostname"])[:_LONGEST_NAME]
        self._departed = [member for member in self._departed if member.status.name != name]
        for node_id, member in self._members.items():
            if member.status.name == name:
                if member.status.state in ("starting", "up"):
                    return f"{name} ({node['NodeID'][:6]})"
                member.status.name, member.superseded = f"{name} ({node_id[:6]})", True
        return name


def _natural(name: str) -> str:
    """So that node-10 follows node-9."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name)
