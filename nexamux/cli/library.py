"""The models on this machine, for the commands that need no daemon to find them."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from nexamux.backends.device import Device
from nexamux.cli import defaults
from nexamux.cli.installation import Installation
from nexamux.cli.settings import Settings
from nexamux.engine.catalog import Catalog, Entry
from nexamux.engine.engine import Engine
from nexamux.engine.model import Model
from nexamux.errors import ModelError, NexaMuxError
from nexamux.weights.file import ModelFile

Folders = Annotated[
    tuple[Path, ...],
    Parameter(
        env_var="NEXAMUX_MODELS",
        show_default=False,
        help="A folder to look in; may be repeated. By default the daemon's, and the one that `pull` writes.",
    ),
]


def folders(given: Sequence[Path]) -> list[Path]:
    for path in (paths := [path.expanduser() for path in given]):
        if not path.exists():
            raise NexaMuxError(f"There is no folder or file {path}.")
    if paths:
        return paths
    if service := Installation.find():
        return [service.locate(path) for path in service.model_paths()]
    config = os.environ.get("NEXAMUX_CONFIG")
    configured = Settings(config=Path(config) if config else None).read_config()
    return list(dict.fromkeys([*configured.paths("models"), defaults.models_folder()]))


def locate(model: str, given: Sequence[Path]) -> Entry:
    """`model` is a file, or a name in the folders. No header is read, so it may be one that can't run."""
    is_file = os.path.isfile(path := os.path.expanduser(model))  # noqa: PTH111, PTH113
    paths = [Path(path)] if is_file else folders(given)
    catalog = Catalog(paths, _never_opened, on_retire=lambda: None)
    catalog.scan()
    entries = catalog.entries if is_file else catalog.named(model)
    if len(entries) > 1:
        choices = " or ".join(entry.name for entry in entries)
        raise NexaMuxError(f"Several models answer to {model!r}: ask for {choices}.")
    if not entries:
        raise NexaMuxError(f"There is no file {model!r}, nor such a model in {', '.join(map(str, paths))}.")
    return entries[0]


def _never_opened(path: Path) -> Model:
    raise AssertionError(path)


@contextmanager
def reading(device: Device, paths: Sequence[Path]) -> Iterator[Engine]:
    """An engine that has read every header, and leaves it to the caller to report the rejected."""
    logging.getLogger("nexamux.engine.catalog").setLevel(logging.ERROR)
    with Engine(device, paths, speculate=False) as engine:
        engine.catalog.refresh()
        yield engine


@contextmanager
def opened(device: Device, entry: Entry) -> Iterator[tuple[Engine, Model]]:
    with reading(device, [entry.path]) as engine:
        if not engine.catalog.models:
            reason = entry.found.problem or next((r.reason for r in engine.catalog.rejected), None)
            raise ModelError(f"{entry.name} can't be run. {reason or f'{entry.path} is missing.'}")
        yield engine, engine.catalog.models[0]


def weights_by_type(file: ModelFile) -> list[tuple[str, int]]:
    """The commonest first."""
    counts: Counter[str] = Counter()
    for tensor in file.tensors.values():
        counts[tensor.type.name] += prod(tensor.shape)
    return counts.most_common()


def format_count(weights: int) -> str:
    return f"{weights / 1e9:.1f}B" if weights >= 999.5e6 else f"{weights / 1e6:.3g}M"
