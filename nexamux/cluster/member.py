"""One node's time in the cluster: greet it, measure it, watch it, and greet it again when Ray restarts it."""

import logging
import pickle
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event, Thread

import msgspec

from nexamux import __version__
from nexamux.backends.probe import Speed
from nexamux.cluster.actor import Actor
from nexamux.cluster.host import Host
from nexamux.cluster.link import Link
from nexamux.cluster.node_device import NodeDevice
from nexamux.cluster.settings import Terms
from nexamux.cluster.wire import NodeFacts, Pulse, Welcome
from nexamux.errors import DeviceError
from nexamux.status import NodeStatus

log = logging.getLogger(__name__)

_PULSE_SECONDS = 1.0
_SILENCE_SECONDS = 10.0
_GREETING_SECONDS = 60.0
_OPENING_SECONDS = 600.0  # a GPU's kernels are built and tuned
_LONGEST_PAUSE_SECONDS = 300.0
_HOPS = 15
_PROBE_BYTES = 1 << 20


class Member:
    def __init__(self, node_id: str, status: NodeStatus, terms: Terms, on_change: Callable[[], None]) -> None:
        self.status = status
        self.devices: dict[NodeDevice, Speed | None] = {}  # replaced, never changed; empty unless it is up
        self.settled = Event()  # its first greeting is over
        self.superseded = False  # it was out of use when another node of its name joined
        self._actor = Actor(node_id)
        self._terms = terms
        self._on_change = on_change
        self._link = Link(self._actor, status, self._note_cut)
        self._usable_bytes: dict[int, int | None] = {}
        self._gone = Event()
        self._thread = Thread(target=self._run, name="node", daemon=True)
        self._thread.start()

    def leave(self, cause: str) -> None:
        self._gone.set()
        self._link.cut(cause)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            self._live()
        except Exception as error:
            log.exception("Node %s is given up.", self.status.name)
            self._link.cut(f"failed: {error!r}.")
        self.settled.set()
        self._actor.end()

    def _live(self) -> None:
        pause = 0.0
        while not self._gone.is_set():
            link, began, devices = self._link, time.monotonic(), {}
            with suppress(DeviceError):
                devices = self._greet(link)
                self.devices, self.status.state = devices, "up"
                if link.reason:  # while it was being greeted
                    self._note_cut(link)
                self._on_change()
                self.settled.set()
                self._watch(link, list(devices))
            self.settled.set()
            for device in devices:
                device.join()
                self._usable_bytes[device.index] = device.usable_bytes
            if not link.actor_died and not self._gone.is_set():
                self._actor.restart()
            # One that keeps failing is tried less and less often.
            lasted = time.monotonic() - began > 2 * _LONGEST_PAUSE_SECONDS
            pause = _PULSE_SECONDS if lasted or not pause else min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._link = Link(self._actor, self.status, self._note_cut)
            self._gone.wait(_LONGEST_PAUSE_SECONDS / 5 if self.status.state == "refused" else pause)

    def _note_cut(self, link: Link) -> None:
        status = self.status
        # What became of a node that was up says more than that it has not come back.
        if link.refused or status.state != "lost":
            status.state, status.notice = "refused" if link.refused else "lost", link.reason
        self.devices = {}
        self._on_change()

    def _greet(self, link: Link) -> dict[NodeDevice, Speed | None]:
        status, terms = self.status, self._terms
        status.version = link.wait(self._actor.call("pulse", "version", retries=-1), _GREETING_SECONDS)
        if status.version != __version__:
            has = f"NexaMux {status.version}" if status.version else "no NexaMux in the Python that runs Ray"
            raise link.refuse(f"has {has}, but needs {__version__}, as here.")
        welcome = Welcome(terms.settings, secrets.randbits(60), terms.measure)
        making = pickle.dumps(partial(Host, welcome, terms.read_settings))
        facts: NodeFacts | None
        facts, problem = link.wait(self._actor.call("pulse", "start", making), _OPENING_SECONDS)
        if problem:
            raise link.refuse(f"can't open its devices. {problem}")
        if not facts:
            link.cut("is being restarted.")
            raise DeviceError(link.reason)
        self._measure(link)
        status.notice, status.fetched_bytes = facts.notice, 0
        status.cache_bytes, status.cache_budget_bytes = facts.cache_bytes, facts.cache_budget_bytes
        hop = {"hop_seconds": status.hop_seconds, "link_seconds_per_byte": 1 / status.link_bytes_per_second}
        return {
            NodeDevice(link, index, device, welcome.first_serial, self._usable_bytes.get(index)): (
                device.speed and msgspec.structs.replace(device.speed, **hop)
            )
            for index, device in enumerate(facts.devices)
        }

    def _measure(self, link: Link) -> None:
        def seconds(data: bytes) -> float:
            started = time.perf_counter()
            link.wait(self._actor.call("pulse", "swallow", data), _GREETING_SECONDS)
            return time.perf_counter() - started

        hop = self.status.hop_seconds = min(seconds(b"") for _ in range(_HOPS))
        full = min(seconds(bytes(_PROBE_BYTES)) for _ in range(4))
        self.status.link_bytes_per_second = _PROBE_BYTES / max(full - hop, full / 2)

    def _watch(self, link: Link, devices: list[NodeDevice]) -> None:
        while not link.is_cut.wait(_PULSE_SECONDS):
            pulse: Pulse | None = link.wait(self._actor.call("pulse", "pulse"), _SILENCE_SECONDS)
            if pulse is None:
                link.cut("was restarted.", actor_died=True)
            elif 0 < self._terms.stuck_seconds < pulse.stuck_seconds:
                link.cut(f"has a step that has made no progress for {pulse.stuck_seconds:.0f} s.")
            else:
                self.status.cache_bytes = pulse.cache_bytes
                _pass_on(pulse, devices)


def _pass_on(pulse: Pulse, devices: list[NodeDevice]) -> None:
    for device, number, is_awaited in pulse.lacking:
        if runner := devices[device].runners.get(number):
            runner.note_lack(is_awaited)
