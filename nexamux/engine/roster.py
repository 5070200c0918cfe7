"""What is said of each name, in the config file and at run time, kept in force as files come and go."""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from threading import RLock

from nexamux.engine.catalog import Entry
from nexamux.engine.engine import Engine
from nexamux.engine.model import Model
from nexamux.engine.names import lookup_key
from nexamux.engine.options import ModelOptions
from nexamux.engine.profile import Profile, check_alias, parse_profile, setting_name
from nexamux.errors import NexaMuxError, RequestError

log = logging.getLogger(__name__)

Profiles = Mapping[str, Profile]  # by name

_MOST_ALIASES = 1024
_ALIAS_CHARACTERS = 256
_OPTIONS = [field.name for field in fields(ModelOptions)]


@dataclass(frozen=True, slots=True)
class Served:
    """What a name in a request stands for."""

    name: str
    model: Model
    profile: Profile  # an alias's settings, over its model's


class _Book:
    """All that has been said. It is replaced whole, so that readers need no lock."""

    def __init__(self, configured: Profiles, changed: Profiles) -> None:
        self.configured = configured
        self.changed = changed
        # Later ones win: run time over the file, and FOLDER/NAME over NAME.
        said = [*sorted(configured.items(), key=lambda item: item[0].count("/")), *changed.items()]
        self.aliases: dict[str, tuple[str, Profile]] = {
            lookup_key(name): (name, {}) for name, profile in said if "alias_of" in profile
        }
        self.models: list[tuple[str, Profile]] = []
        for name, profile in said:
            if (key := lookup_key(name)) in self.aliases:
                alias, earlier = self.aliases[key]
                self.aliases[key] = alias, {**earlier, **profile}
            elif profile:
                self.models.append((name, profile))
        for _, profile in self.aliases.values():
            check_alias(profile)


class Roster:
    def __init__(self, engine: Engine) -> None:
        self.problems: list[str] = []
        self._engine = engine
        self._catalog = engine.catalog
        self._loader = ThreadPoolExecutor(1, "preload")
        self._book = _Book({}, {})
        self._applied: dict[Model, Profile] = {}
        self._unfit_pins: list[str] = []
        self._lock = RLock()

    def resolve(self, name: str) -> Served:
        alias, own = self._alias(name)
        model = self._catalog.find(own.get("alias_of", name))
        with self._lock:
            self.sync()
            return Served(alias or model.name, model, {**self._applied.get(model, {}), **own})

    def aliases(self) -> list[tuple[str, Entry]]:
        """Those that can be served, each with its file."""
        named = [self._alias(key) for key in self._book.aliases]
        targets = [(alias, self._catalog.named(own["alias_of"])) for alias, own in named if alias]
        return [(alias, entries[0]) for alias, entries in targets if len(entries) == 1]

    def configure(self, profiles: Profiles) -> None:
        """Replaces what the config file says, unless its pins can't fit."""
        with self._lock:
            self._adopt(_Book(profiles, self._book.changed))

    def change(self, name: str, changes: Mapping[str, object]) -> Served:
        """`alias_of` makes `name` an alias. None takes back an earlier change."""
        undone = [setting_name(key) for key, value in changes.items() if value is None]
        given = parse_profile({key: value for key, value in changes.items() if value is not None})
        if "alias_of" in undone:
            raise RequestError("To remove an alias, use `unalias`.", "alias_of")
        with self._lock:
            if "alias_of" in given:
                name = self._name_for_alias(name)
                given["alias_of"] = self._target_for_alias(given["alias_of"])
            else:
                name = self.resolve(name).name
            changed = dict(self._book.changed)
            kept = {key: value for key, value in changed.pop(name, {}).items() if key not in undone}
            book = _Book(self._book.configured, changed | {name: kept | given})
            self._adopt(book, pinning=name if given.get("pin") else None)
            return self.resolve(name)

    def remove_alias(self, name: str) -> None:
        with self._lock:
            key, book = lookup_key(name), self._book
            if key not in book.aliases:
                raise RequestError(f"There is no alias {name[:200]!r}.", "model")
            without = _Book(book.configured, {n: p for n, p in book.changed.items() if lookup_key(n) != key})
            if key in without.aliases:
                raise RequestError(f"The alias {name!r} is in the config file; remove it there.", "model")
            self._adopt(without)

    def sync(self) -> None:
        """Applies the settings to the models that the catalog now has."""
        with self._lock:
            wanted = self._wanted(self._book)
            if wanted != self._applied:
                self._apply(wanted)
            problems = [*self._unfit_pins, *self._idle_names()]
            for problem in problems:
                if problem not in self.problems:
                    log.warning("%s", problem)
            self.problems = problems

    def _adopt(self, book: _Book, pinning: str | None = None) -> None:
        """All or nothing. A pin that is already waiting for room stops no change but `pinning` it again."""
        for name, profile in book.models:
            for entry in self._catalog.named(name) if profile.get("pin") else []:
                self._catalog.read(entry)
        before, after = self._wanted(self._book), self._wanted(book)
        options = {model: _options(after.get(model, {})) for model in before | after}
        for model, option in options.items():
            if option.pin and before.get(model, {}).get("pin") and model.name != pinning:
                options[model] = replace(option, pin=model.options.pin)
        self._configure(options)
        self._book = book
        self.sync()

    def _wanted(self, book: _Book) -> dict[Model, Profile]:
        wanted: dict[Model, Profile] = {}
        for name, profile in book.models:
            for entry in self._catalog.named(name):
                if entry.model:
                    wanted[entry.model] = {**wanted.get(entry.model, {}), **profile}
        return wanted

    def _apply(self, wanted: dict[Model, Profile]) -> None:
        """A file may arrive that is too large for its pin. It is then served without."""
        options = {model: _options(wanted.get(model, {})) for model in self._applied | wanted}
        self._unfit_pins = []
        for model in sorted(options, key=lambda model: options[model].pin):  # unpinning makes room
            try:
                self._configure({model: options[model]})
            except RequestError as error:
                self._unfit_pins.append(f"{model.name!r} is not pinned. {error}")
                self._configure({model: replace(options[model], pin=False)})
        for model, profile in wanted.items():
            if profile.get("preload") and not self._applied.get(model, {}).get("preload"):
                self._loader.submit(self._preload, model)
        self._applied = wanted

    def _configure(self, options: Mapping[Model, ModelOptions]) -> None:
        if new := {m: option for m, option in options.items() if option != m.options and not m.retired}:
            self._engine.configure(new)

    def _preload(self, model: Model) -> None:
        try:
            self._engine.preload(model)
        except NexaMuxError as error:
            log.warning("%r was not preloaded: %s", model.name, error)

    def _idle_names(self) -> Iterator[str]:
        for name in dict(self._book.models):
            if not self._catalog.named(name):
                yield f"There are settings for {name!r}, but no model of that name."
        for name, profile in self._book.aliases.values():
            target = profile["alias_of"]
            if self._catalog.named(name):
                yield f"The alias {name!r} is hidden by a file of that name."
            elif (count := len(self._catalog.named(target))) != 1:
                yield f"The alias {name!r} is for {target!r}, but {count or 'no'} files have that name."

    def _alias(self, name: str) -> tuple[str | None, Profile]:
        alias = self._book.aliases.get(lookup_key(name))
        return alias if alias and not self._catalog.named(name) else (None, {})

    def _name_for_alias(self, name: str) -> str:
        key = lookup_key(name)
        if not (key and name.isprintable() and len(name) <= _ALIAS_CHARACTERS):
            raise RequestError(
                f"An alias needs a name of 1 to {_ALIAS_CHARACTERS} printable characters.", "model"
            )
        self._catalog.scan()
        if self._catalog.named(name):
            raise RequestError(f"{name!r} is a file's name, so it can't be an alias.", "model")
        if key not in self._book.aliases and len(self._book.aliases) >= _MOST_ALIASES:
            raise RequestError(f"There are {_MOST_ALIASES} aliases already; remove one first.", "model")
        return self._alias(name)[0] or name.strip()

    def _target_for_alias(self, name: str) -> str:
        served = self.resolve(name)
        if "alias_of" in served.profile:
            message = f"{served.name!r} is an alias itself; name its model, {served.model.name!r}."
            raise RequestError(message, "alias_of")
        return served.name


def _options(profile: Profile) -> ModelOptions:
    return ModelOptions(**{name: profile[name] for name in _OPTIONS if name in profile})
