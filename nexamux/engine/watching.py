"""Notices changes to files and folders."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from watchfiles import watch

log = logging.getLogger(__name__)

_QUIET_MILLISECONDS = 100  # a save that takes several steps counts as one change
_FIRST_LOOK_MILLISECONDS = 500
_RECHECK_SECONDS = 30  # network file systems send no events
_POLL_SECONDS = 2


@contextmanager
def watching(places: Callable[[], set[Path]], check: Callable[[], None]) -> Iterator[None]:
    """Calls `check` on a thread when one of `places()`, or an entry of one, may have changed."""
    stop = Event()

    def run() -> None:
        while not stop.is_set():
            try:
                _watch_until_change(places, check, stop)
            except Exception:
                log.exception("Looking for changed files failed.")
                stop.wait(_RECHECK_SECONDS)

    thread = Thread(target=run, name="watcher")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _watch_until_change(places: Callable[[], set[Path]], check: Callable[[], None], stop: Event) -> None:
    """Ends at a change, since that may have made or replaced a folder."""
    watched = places()
    due = 0.0  # the first check is for what changed before the watch began
    for paths in _changed_paths(watched, stop):
        changed = any(path in watched or path.parent in watched for path in paths)
        if changed or time.monotonic() > due:
            check()
            due = time.monotonic() + _RECHECK_SECONDS
        if changed or places() != watched:
            return


def _changed_paths(places: set[Path], stop: Event) -> Iterator[set[Path]]:
    # A file is watched through its folder, since editors save by renaming another file over it.
    folders = {place if os.path.isdir(place) else place.parent for place in places}  # noqa: PTH112
    # The kernel may be out of watches, and watchfiles fails on a name that isn't UTF-8.
    with suppress(OSError, RuntimeError, UnicodeError):
        for changes in watch(
            *filter(os.path.isdir, folders),
            watch_filter=None,
            step=_QUIET_MILLISECONDS,
            stop_event=stop,
            rust_timeout=_FIRST_LOOK_MILLISECONDS,
            yield_on_timeout=True,
            recursive=False,
            ignore_permission_denied=True,
        ):
            yield {Path(path) for _, path in changes}
    if not stop.wait(_POLL_SECONDS):
        yield places
