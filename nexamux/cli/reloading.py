"""Carries changes to the config file and the model folders into the running daemon."""

import logging
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from cyclopts import CycloptsError

from nexamux.cli.config_file import ConfigFile
from nexamux.cli.settings import Settings
from nexamux.errors import NexaMuxError
from nexamux.server.access import Access
from nexamux.server.service import Service

log = logging.getLogger(__name__)

_LIVE = {"models", "api_key", "allow_host", "allow_origin", "stream_keep_alive"}


def access_for(settings: Settings, host: str) -> Access:
    return Access(settings.api_key, [host, *settings.allow_host], settings.allow_origin)


class Reloader:
    def __init__(
        self, service: Service, settings: Settings, reread: Callable[[], Settings], exposed: bool
    ) -> None:
        """`exposed` is whether other machines can reach the port."""
        self._service = service
        self._at_start = self._settings = settings
        self._reread = reread
        self._exposed = exposed
        self._file = settings.config_file()
        self._config = settings.read_config()
        service.roster.configure(self._config.profiles)

    def places(self) -> set[Path]:
        files = [path.absolute() for path in self._at_start.config_candidates()]
        return self._service.engine.catalog.places.union(files, (Path(os.path.realpath(f)) for f in files))

    def check(self) -> None:
        try:
            problems = self._reload()
        except (NexaMuxError, CycloptsError, OSError) as error:
            problems = [
                f"The config was not reloaded, so the old one holds. {' '.join(str(error).splitlines())}"
            ]
        for problem in problems:
            if problem not in self._service.config_problems:
                log.warning("%s", problem)
        self._service.config_problems = problems
        self._service.engine.catalog.scan()
        self._service.headers.catch_up()

    def _reload(self) -> list[str]:
        # As in the middle of a slow save. The defaults would take over, and they have no key.
        if (
            self._file
            and self._config != ConfigFile()
            and not (self._file.exists() and self._file.stat().st_size)
        ):
            raise NexaMuxError(f"{self._file} is gone or empty.")
        settings = self._reread()
        config = settings.read_config()
        if (settings, config) != (self._settings, self._config):
            self._apply(settings, config)
            log.info("Reloaded %s.", self._file)
        return [
            f"The new `{field.name}` takes effect only after a restart."
            for field in fields(Settings)
            if field.name not in _LIVE
            and getattr(settings, field.name) != getattr(self._at_start, field.name)
        ]

    def _apply(self, settings: Settings, config: ConfigFile) -> None:
        """Whatever can fail comes first."""
        service, catalog = self._service, self._service.engine.catalog
        if self._exposed and not settings.api_key.strip():
            raise NexaMuxError("Other machines can reach the daemon, so it must keep an API key.")
        paths = catalog.paths if settings.models == self._settings.models else settings.model_paths()
        service.roster.configure(config.profiles)
        catalog.paths = paths
        service.access = access_for(settings, self._at_start.host)
        service.keep_alive_seconds = settings.stream_keep_alive
        self._settings, self._config, self._file = settings, config, settings.config_file()
