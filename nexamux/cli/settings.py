"""The daemon's settings. A flag beats a `NEXAMUX_*` variable, which beats the TOML file."""

import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, ArgumentCollection, Parameter, Token, config, validators

from nexamux.cli import defaults
from nexamux.errors import NexaMuxError
from nexamux.sizes import Share, parse_budget

_PREFIX = "NEXAMUX_"


def _budget(_: object, tokens: Sequence[Token]) -> int | Share:
    [token] = tokens
    try:
        return parse_budget(token.value)
    except NexaMuxError as error:
        origin = token.keyword if token.source in ("cli", "env") else f"budget in {token.source}"
        raise NexaMuxError(f"{origin}: {error}") from None


def _check_origin(_: object, origin: str) -> None:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/\s,]+/?", origin):
        raise ValueError("An origin is a scheme and a host, such as http://localhost:3000.")


_NO_DEFAULT = Parameter(show_default=False)
_Origin = Annotated[str, Parameter(validator=_check_origin)]
Positive = Annotated[int, Parameter(validator=validators.Number(gte=1))]


@Parameter(name="*", negative=())
@dataclass(frozen=True, kw_only=True)
class Settings:
    models: Annotated[tuple[Path, ...], _NO_DEFAULT] = ()
    """A folder of GGUF files, searched recursively, or one file; may be repeated.
    By default ~/.local/share/nexamux/models, where `nexamux pull` writes."""

    budget: Annotated[
        int | Share | None, Parameter(converter=_budget, n_tokens=1, accepts_keys=False, metavar="SIZE")
    ] = None
    """Cap on weights, KV and scratch together, such as 512MiB, 4GB or 80%.
    By default 85% of free VRAM or, on the CPU, 40% of available RAM."""

    context: Positive | None = None
    """Most tokens that a sequence may hold. By default the model's own, lowered to what the budget holds."""

    backend: defaults.Backend = "auto"
    """`auto` takes a GPU if there is one, else the CPU. `opencl` takes any OpenCL device, or fails."""

    threads: Positive | None = None
    """CPU workers. By default one for each physical core."""

    speculate: Annotated[bool, Parameter(negative="--no-speculate")] = True
    """Guess tokens from earlier text and verify them in one step. The output is the same either way."""

    host: str = defaults.HOST
    """Address to listen on. Any but loopback needs an API key."""

    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = defaults.PORT
    """Port to listen on; 0 picks a free one."""

    api_key: Annotated[str, _NO_DEFAULT, Parameter(allow_leading_hyphen=True)] = ""
    """Required on every route but /health."""

    allow_host: Annotated[tuple[str, ...], _NO_DEFAULT] = ()
    """A name by which a daemon with no key may be reached, such as a reverse proxy's; may be repeated."""

    allow_origin: Annotated[tuple[_Origin, ...], _NO_DEFAULT] = ()
    """A site whose pages may call the daemon, such as http://localhost:3000; may be repeated."""

    config: Path | None = None
    """TOML file of these settings.
    By default ~/.config/nexamux/config.toml, else /etc/nexamux/config.toml."""

    def model_paths(self) -> list[Path]:
        if not self.models:
            defaults.models_folder().mkdir(parents=True, exist_ok=True)
        paths = [path.expanduser() for path in self.models] or [defaults.models_folder()]
        for path in paths:
            if not path.exists():
                raise NexaMuxError(f"There is no folder or file {path}; check the `models` setting.")
        return paths


_NAMES = [field.name for field in fields(Settings)]


def check_variables() -> None:
    """Other programs may share the prefix, so only a near miss counts as a mistake."""
    known = [name.upper() for name in _NAMES]
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        if name != variable and name not in known and (meant := get_close_matches(name, known, cutoff=0.8)):
            raise NexaMuxError(f"{variable} is not a setting; did you mean {_PREFIX}{meant[0]}?")


def _from_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    named = [Path(token.value).expanduser() for token in arguments["--config"].tokens]
    for path in (named or [path for path in defaults.config_files() if path.exists()])[:1]:
        config.Dict(_read_file(path), source=str(path))(app, commands, arguments)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise NexaMuxError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    known = [name for name in _NAMES if name != "config"]
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            meant = get_close_matches(name.lower(), known)
            advice = f"did you mean {meant[0]}?" if meant else f"the settings are {', '.join(known)}."
            raise NexaMuxError(f"{key} in {path} is not a setting; {advice}")
        values = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int, float) or name == "speculate" for item in values):
            raise NexaMuxError(f"{key} in {path} must be a string or a number, or a list of them.")
        # As text, so that a value is checked exactly as its flag is. Paths start from the file's folder.
        texts = [str(path.parent / Path(str(v)).expanduser() if name == "models" else v) for v in values]
        if texts:
            settings[name.replace("_", "-")] = texts if isinstance(value, list) else texts[0]
    return settings


SOURCES = (config.Env(_PREFIX, command=False), _from_file)
