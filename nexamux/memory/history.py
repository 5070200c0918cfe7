"""The latest evictions and page-ins, of all devices."""

import time
from collections import deque

from msgspec.structs import replace

from nexamux.status import Eviction, PageIn

_KEPT = 50
_SAME_LOAD_SECONDS = 1.0


class History:
    def __init__(self) -> None:
        self.evictions: deque[Eviction] = deque(maxlen=_KEPT)
        self.page_ins: deque[PageIn] = deque(maxlen=_KEPT)
        self.paging_seconds = 0.0
        self.last_paged_in = 0.0  # by the monotonic clock

    def evict(self, model: str, size: int, reason: str) -> None:
        last = self.evictions[-1] if self.evictions else None
        if last and (last.model, last.reason) == (model, reason):
            self.evictions[-1] = replace(
                last, time=time.time(), units=last.units + 1, bytes=last.bytes + size
            )
        else:
            self.evictions.append(
                Eviction(last.serial + 1 if last else 1, time.time(), model, 1, size, reason)
            )

    def page_in(self, model: str, size: int, started: float) -> None:
        last = self.page_ins[-1] if self.page_ins else None
        gap, self.last_paged_in = started - self.last_paged_in, time.monotonic()
        self.paging_seconds += (seconds := self.last_paged_in - started)
        if last and last.model == model and gap < _SAME_LOAD_SECONDS:
            self.page_ins[-1] = PageIn(
                last.serial, time.time(), model, last.units + 1, last.bytes + size, last.seconds + seconds
            )
        else:
            self.page_ins.append(PageIn(last.serial + 1 if last else 1, time.time(), model, 1, size, seconds))

    def add_seconds(self, model: str, seconds: float) -> None:
        """To a model's latest page-in. A node takes its time after it has been asked."""
        for at, entry in reversed(list(enumerate(self.page_ins))):
            if entry.model == model:
                self.page_ins[at] = replace(entry, seconds=entry.seconds + seconds)
                return
