"""For commands that run one model file themselves, with no daemon."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nexamux.backends.select import open_device
from nexamux.cli import defaults
from nexamux.cli.terminal import log_to_stderr
from nexamux.engine.engine import Engine
from nexamux.engine.model import Model
from nexamux.errors import NexaMuxError
from nexamux.sizes import parse_budget


@contextmanager
def local_model(
    path: Path, backend: defaults.Backend, budget: str | None, threads: int | None
) -> Iterator[tuple[Engine, Model]]:
    log_to_stderr()
    if not path.is_file():
        raise NexaMuxError(f"There is no file {path}.")
    device = open_device(backend, parse_budget(budget) if budget else None, threads)
    with Engine(device, [path], speculate=False) as engine:
        engine.catalog.refresh()
        if not engine.catalog.models:
            raise NexaMuxError(f"{path} can't be run.")  # the reason has just been logged
        yield engine, engine.catalog.models[0]
