"""The model files in the served folders: those that can run, and why the others can't.

Finding files is quick and reading a header is not, so a file has its name before it is read.
"""

import logging
import os
import resource
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from nexamux.engine.model import Model
from nexamux.engine.names import listed_names, lookup_key, names_of, printable
from nexamux.errors import ModelError, NexaMuxError, RequestError, UnknownModelError
from nexamux.status import Rejection

log = logging.getLogger(__name__)

_NAMES_OFFERED = 200


@dataclass(slots=True, eq=False)
class Entry:
    """One version of a file. Once read, it has a model or a reason for having none."""

    path: Path
    stamp: tuple[int, ...]
    name: str = ""
    model: Model | None = None
    reason: str | None = None

    @property
    def unread(self) -> bool:
        return self.model is None and self.reason is None

    @property
    def stale(self) -> bool:
        return self.model.file.replaced() if self.model else self.stamp != _stamp(self.path)


class Catalog:
    def __init__(
        self, paths: Sequence[Path], open_model: Callable[[Path], Model], on_retire: Callable[[], None]
    ) -> None:
        self.paths = paths  # a change takes effect at the next scan
        self.places: set[Path] = set()  # the folders and files in which a change would matter
        self._open_model = open_model
        self._on_retire = on_retire
        # These two are replaced whole, so that readers need no lock.
        self._entries: dict[Path, Entry] = {}
        self._by_key: dict[str, list[Entry]] = {}
        self._changing = Lock()

    @property
    def entries(self) -> list[Entry]:
        """All but the rejected."""
        return [entry for entry in self._entries.values() if entry.reason is None]

    @property
    def models(self) -> list[Model]:
        return [entry.model for entry in self._entries.values() if entry.model]

    @property
    def rejected(self) -> list[Rejection]:
        return [Rejection(printable(str(e.path)), e.reason) for e in self._entries.values() if e.reason]

    def named(self, name: str) -> list[Entry]:
        """The files that answered to `name` at the last scan, but for the rejected."""
        entries = [entry for entry in self._by_key.get(lookup_key(name), []) if entry.reason is None]
        return [entry for entry in entries if entry.name == name] or entries

    def find(self, name: str) -> Model:
        """Reads no header but that of the file asked for."""
        entries = self.named(name)
        if len(entries) != 1 or entries[0].stale:
            self.scan()
        models = [model for entry in self.named(name) if (model := self.read(entry))]
        if len(models) > 1:
            choices = " or ".join(model.name for model in models)
            raise RequestError(f"Several models answer to {name!r}: ask for {choices}.", "model")
        if not models:
            raise self._unknown(name)
        return models[0]

    def refresh(self) -> None:
        self.scan()
        for entry in self.entries:
            self.read(entry)

    def scan(self) -> None:
        """Notes the files that are new or changed, and retires those that are gone."""
        with self._changing:
            roots = {Path(os.path.normpath(path.absolute())) for path in self.paths}
            folders = {folder: files for root in roots for folder, files in _walk(root)}
            files = {root for root in roots if root.is_file()}.union(*folders.values())
            targets = {Path(os.path.realpath(path)) for path in files if path.is_symlink()}
            self.places = roots | folders.keys() | targets
            old = self._entries
            new = {
                path: old[path] if path in old and not old[path].stale else Entry(path, _stamp(path))
                for path in sorted(files)
            }
            if new == old:
                return
            self._publish(new)
            for path, entry in old.items():
                if entry.model and new.get(path) is not entry:
                    entry.model.retired = True
                    self._on_retire()

    def read(self, entry: Entry) -> Model | None:
        """Takes no lock while it reads, so a request never waits for another file's header."""
        if entry.unread:
            outcome = self._open(entry.path)
            with self._changing:
                if entry.unread and isinstance(outcome, str):
                    log.warning("Rejected %r: %s", str(entry.path), outcome)
                    entry.reason = outcome
                    self._publish(self._entries)  # it may have shared its name
                elif entry.unread and isinstance(outcome, Model):
                    outcome.name = entry.name
                    outcome.retired = self._entries.get(entry.path) is not entry
                    entry.model = outcome
        return entry.model

    def _open(self, path: Path) -> Model | str:
        try:
            self._check_open_files()
            return self._open_model(path)
        except NexaMuxError as error:
            return str(error)
        except Exception as error:  # no file may stop the others from serving
            log.exception("Reading %r failed", str(path))
            return f"Reading it failed with {type(error).__name__}."

    def _check_open_files(self) -> None:
        """Each model keeps its file open, and clients need descriptors too."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self.models) >= limit // 2:
            raise ModelError(f"Models hold half the limit of {limit} open files; raise `ulimit -n`.")

    def _publish(self, entries: dict[Path, Entry]) -> None:
        names = listed_names([path for path, entry in entries.items() if entry.reason is None])
        by_key = defaultdict(list)
        for path, entry in entries.items():
            entry.name = names.get(path, entry.name)
            if entry.model:
                entry.model.name = entry.name
            for key in set(map(lookup_key, [*names_of(path), entry.name])):
                by_key[key].append(entry)
        self._entries, self._by_key = entries, by_key

    def _unknown(self, name: str) -> UnknownModelError:
        problem = f"There is no model {name[:200]!r}."
        for entry in self._by_key.get(lookup_key(name), []):
            if entry.reason:
                problem = f"The model {name!r} was rejected. {entry.reason}"
        known = [entry.name for entry in self.entries]
        more = f" and {len(known) - _NAMES_OFFERED} more" if len(known) > _NAMES_OFFERED else ""
        offer = (
            f"Known models: {', '.join(known[:_NAMES_OFFERED])}{more}."
            if known
            else "No model is being served."
        )
        return UnknownModelError(f"{problem} {offer}")


def _walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder, with its GGUF files."""
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        subfolders.sort()
        if (real := os.path.realpath(folder)) in visited:  # a link may lead back up
            subfolders.clear()
            continue
        visited.add(real)
        yield Path(folder), [Path(folder, file) for file in files if file.lower().endswith(".gguf")]


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
