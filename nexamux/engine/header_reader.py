"""Reads the catalog's headers in the background, giving way to requests."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

from nexamux.engine.catalog import Catalog
from nexamux.errors import DeviceError

# A header is walked in Python, with the GIL held. While a request runs, that gets a tenth of the time.
_REST_PER_SECOND = 9


class HeaderReader:
    def __init__(self, catalog: Catalog, on_change: Callable[[], None]) -> None:
        self._catalog = catalog
        self._on_change = on_change
        self._thread = ThreadPoolExecutor(1, "headers")
        self._requests = 0
        self._idle = Event()
        self._idle.set()
        self._closed = False

    def catch_up(self) -> Future[None]:
        """Done when every file that has been found so far is read."""
        return self._thread.submit(self._read_all)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Marks a request as running. For one thread's use."""
        self._requests += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._idle.set()

    def close(self) -> None:
        """Later calls of `catch_up` read nothing."""
        self._closed = True

    def _read_all(self) -> None:
        with suppress(DeviceError):  # the engine has stopped
            self._on_change()
            for entry in self._catalog.entries:
                if entry.unread and not self._closed:
                    started = time.thread_time()
                    self._catalog.read(entry)
                    self._on_change()
                    self._idle.wait(_REST_PER_SECOND * (time.thread_time() - started))
