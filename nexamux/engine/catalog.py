"""The model files in the served folders: those that can run, and why the others can't."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from nexamux.engine.model import Model
from nexamux.engine.names import listed_names, lookup_key, names_of, printable
from nexamux.errors import NexaMuxError, RequestError, UnknownModelError
from nexamux.status import Rejection

log = logging.getLogger(__name__)

_NAMES_OFFERED = 200


@dataclass(frozen=True, slots=True)
class _Rejected:
    stamp: tuple[int, ...]  # the file is read again once this differs
    reason: str


@dataclass(frozen=True, slots=True)
class _Listing:
    """Replaced whole, so that readers need no lock."""

    models: dict[Path, Model] = field(default_factory=dict)
    rejected: dict[Path, _Rejected] = field(default_factory=dict)
    by_key: dict[str, list[Model]] = field(default_factory=dict)


class Catalog:
    def __init__(
        self, paths: Sequence[Path], open_model: Callable[[Path], Model], on_retire: Callable[[], None]
    ) -> None:
        self._roots = [Path(os.path.normpath(path.absolute())) for path in paths]
        self._open_model = open_model
        self._on_retire = on_retire
        self._listing = _Listing()
        self._refreshing = Lock()

    @property
    def models(self) -> list[Model]:
        return list(self._listing.models.values())

    @property
    def rejected(self) -> list[Rejection]:
        return [
            Rejection(printable(str(path)), entry.reason) for path, entry in self._listing.rejected.items()
        ]

    def find(self, name: str) -> Model:
        matches = self._matches(name)
        if len(matches) != 1 or matches[0].file.replaced():
            self.refresh()
            matches = self._matches(name)
        if len(matches) > 1:
            choices = " or ".join(model.name for model in matches)
            raise RequestError(f"Several models answer to {name!r}: ask for {choices}.", "model")
        if matches:
            return matches[0]
        problem = f"There is no model {name[:200]!r}."
        for path, entry in self._listing.rejected.items():
            if lookup_key(name) in map(lookup_key, names_of(path)):
                problem = f"The model {name!r} was rejected. {entry.reason}"
        known = [model.name for model in self.models]
        more = f" and {len(known) - _NAMES_OFFERED} more" if len(known) > _NAMES_OFFERED else ""
        offer = (
            f"Known models: {', '.join(known[:_NAMES_OFFERED])}{more}."
            if known
            else "No model is being served."
        )
        raise UnknownModelError(f"{problem} {offer}")

    def refresh(self) -> None:
        """Reads the headers of the files that are new or changed, and forgets those that are gone."""
        with self._refreshing:
            old, new = self._listing, _Listing(by_key=defaultdict(list))
            for path in self._files():
                entry = self._examine(path, old)
                if isinstance(entry, Model):
                    new.models[path] = entry
                else:
                    new.rejected[path] = entry
            for path, name in listed_names(new.models).items():
                new.models[path].name = name
                for key in map(lookup_key, names_of(path)):
                    new.by_key[key].append(new.models[path])
            self._listing = new
            for model in set(old.models.values()) - set(new.models.values()):
                model.retired = True
                self._on_retire()

    def _matches(self, name: str) -> list[Model]:
        exact = [model for model in self.models if model.name == name]
        return exact or self._listing.by_key.get(lookup_key(name), [])

    def _examine(self, path: Path, old: _Listing) -> Model | _Rejected:
        if path in old.models and not old.models[path].file.replaced():
            return old.models[path]
        stamp = _stamp(path)
        if path in old.rejected and old.rejected[path].stamp == stamp:
            return old.rejected[path]
        try:
            return self._open_model(path)
        except NexaMuxError as error:
            log.warning("Rejected %r: %s", str(path), error)
            return _Rejected(stamp, str(error))
        except Exception as error:  # no file may stop the others from serving
            log.exception("Rejected %r", str(path))
            return _Rejected(stamp, f"Reading it failed with {type(error).__name__}.")

    def _files(self) -> list[Path]:
        return sorted({path for root in self._roots for path in _walk(root)})


def _walk(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        subfolders.sort()
        if (real := os.path.realpath(folder)) in visited:  # a link may lead back up
            subfolders.clear()
            continue
        visited.add(real)
        yield from (Path(folder, file) for file in files if file.lower().endswith(".gguf"))


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
