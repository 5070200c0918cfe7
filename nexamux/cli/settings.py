"""The daemon's settings. A flag beats a `NEXAMUX_*` variable, which beats the TOML file."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from cyclopts import App, ArgumentCollection, Parameter, Token, config, validators

from nexamux.cli import defaults
from nexamux.cli.config_file import ConfigFile, read_config
from nexamux.cli.keys import read_keys
from nexamux.cluster.address import Address, Local, parse_cluster
from nexamux.errors import NexaMuxError
from nexamux.sizes import Share, parse_budget

T = TypeVar("T")

_PREFIX = "NEXAMUX_"
_CREDENTIAL = "api-keys"


def _budget(_: object, tokens: Sequence[Token], name: str = "budget") -> int | Share:
    return _parsed(parse_budget, tokens, name)


def _parsed(parse: Callable[[str], T], tokens: Sequence[Token], name: str) -> T:
    [token] = tokens
    try:
        return parse(token.value)
    except NexaMuxError as error:
        origin = token.keyword if token.source in ("cli", "env") else f"{name} in {token.source}"
        raise NexaMuxError(f"{origin}: {error}") from None


def _host_budget(kind: object, tokens: Sequence[Token], name: str = "host_budget") -> int | Share:
    nothing = re.fullmatch(r"0+(\.0*)?\s*(%|[kmgt]?i?b?)", tokens[0].value.strip().lower())
    return 0 if nothing else _budget(kind, tokens, name)


def _cache_budget(kind: object, tokens: Sequence[Token]) -> int | Share:
    return _host_budget(kind, tokens, "cache_budget")


def _cluster(_: object, tokens: Sequence[Token]) -> Address | Local | None:
    return _parsed(parse_cluster, tokens, "cluster") if tokens[0].value.strip() else None


def _check_origin(_: object, origin: str) -> None:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/\s,]+/?", origin):
        raise ValueError("An origin is a scheme and a host, such as http://localhost:3000.")


def _one_key(_: object, variable: str) -> list[str]:
    """Spaces and all, since the client sends the same variable. An empty one leaves the file's in force."""
    return [variable] if variable.strip() else []


_NO_DEFAULT = Parameter(show_default=False)
_SIZE = Parameter(n_tokens=1, accepts_keys=False, metavar="SIZE")
_Origin = Annotated[str, Parameter(validator=_check_origin)]
_Seconds = Annotated[float, Parameter(validator=validators.Number(gte=0, lte=86400), metavar="SECONDS")]
_KEYS = Parameter(allow_leading_hyphen=True, env_var_split=_one_key, metavar="KEY")
Positive = Annotated[int, Parameter(validator=validators.Number(gte=1))]


@Parameter(name="*", negative=())
@dataclass(frozen=True, kw_only=True)
class Settings:
    models: Annotated[tuple[Path, ...], _NO_DEFAULT] = ()
    """A folder of GGUF files, searched recursively, or one file; may be repeated.
    By default ~/.local/share/nexamux/models, where `nexamux pull` writes."""

    budget: Annotated[int | Share | None, _SIZE, Parameter(converter=_budget)] = None
    """Cap on weights, KV and scratch together on each device, such as 512MiB, 4GB or 80%.
    By default 85% of free VRAM or, on the CPU, 40% of available RAM."""

    host_budget: Annotated[int | Share | None, _SIZE, Parameter(converter=_host_budget)] = None
    """Cap on what waits in RAM after leaving the budget: KV and a GPU's weights; 0 keeps none.
    By default 40% of available RAM or, on the CPU, 10%."""

    kv_type: Literal["f16", "q8_0"] = "f16"
    """`q8_0` takes about half the memory, and changes answers slightly."""

    context: Positive | None = None
    """Most tokens that a sequence may hold. By default the model's own, lowered to what the budget holds."""

    backend: defaults.Backend = "auto"
    """`auto` takes the GPUs, and the CPU for what they can't hold. `opencl` takes only OpenCL devices."""

    devices: Annotated[tuple[str, ...], _NO_DEFAULT] = ()
    """The devices to use, the preferred one first, each with an optional budget: opencl:0=3.5GiB,cpu=8GiB.
    By default every discrete GPU, and the CPU for what they can't hold."""

    split: Annotated[tuple[str, ...], _NO_DEFAULT] = ()
    """The share of every model's layers for each of `devices`, such as 3,1.
    By default speed and memory decide."""

    threads: Positive | None = None
    """CPU workers. By default one for each physical core."""

    cluster: Annotated[
        Address | Local | None,
        Parameter(n_tokens=1, accepts_keys=False, converter=_cluster, metavar="ADDRESS"),
    ] = None
    """Run on the nodes of the Ray cluster whose head is there, in place of this machine's devices.
    local:N starts N nodes on loopback, to try it out."""

    cache_budget: Annotated[int | Share | None, _SIZE, Parameter(converter=_cache_budget)] = None
    """Cap on the weights that a node of a cluster keeps on its disk. By default half of the free disk."""

    speculate: Annotated[bool, Parameter(negative="--no-speculate")] = True
    """Guess tokens from earlier text and verify them in one step. The output is the same either way."""

    stream_keep_alive: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=3600))] = 5
    """Seconds that a stream may be silent before it is sent a comment; 0 sends none."""

    stop_timeout: _Seconds = 30
    """Seconds that running replies get to finish after SIGTERM."""

    stuck_timeout: _Seconds = 300
    """Seconds that a step may make no progress before /health and systemd's watchdog fail; 0 is no limit."""

    host: str = defaults.HOST
    """Address to listen on. Any but loopback needs an API key."""

    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = defaults.PORT
    """Port to listen on; 0 picks a free one."""

    api_key: Annotated[tuple[str, ...], _NO_DEFAULT, _KEYS] = ()
    """Required on every route but /health and the dashboard's files; may be repeated."""

    api_key_file: Path | None = None
    """A file of more keys, one a line. Edits take effect at once."""

    allow_host: Annotated[tuple[str, ...], _NO_DEFAULT] = ()
    """A name by which a daemon with no key may be reached, such as a reverse proxy's; may be repeated."""

    allow_origin: Annotated[tuple[_Origin, ...], _NO_DEFAULT] = ()
    """A site whose pages may call the daemon, such as http://localhost:3000; may be repeated."""

    config: Path | None = None
    """TOML file of these settings.
    By default ~/.config/nexamux/config.toml, else /etc/nexamux/config.toml."""

    def config_candidates(self) -> list[Path]:
        return [self.config.expanduser()] if self.config else defaults.config_files()

    def config_file(self) -> Path | None:
        return next((path for path in self.config_candidates() if self.config or path.exists()), None)

    def read_config(self) -> ConfigFile:
        path = self.config_file()
        return read_config(path, [name for name in _NAMES if name != "config"]) if path else ConfigFile()

    def key_files(self) -> list[Path]:
        files = [self.api_key_file.expanduser()] if self.api_key_file else []
        credentials = os.environ.get("CREDENTIALS_DIRECTORY")  # from systemd's LoadCredential=
        if credentials and Path(credentials, _CREDENTIAL).exists():
            files.append(Path(credentials, _CREDENTIAL))
        return files

    def api_keys(self) -> list[str]:
        given = [key for key in self.api_key if key.strip()]
        return given + [key for file in self.key_files() for key in read_keys(file)]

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
    located = Settings(config=next((Path(token.value) for token in arguments["--config"].tokens), None))
    config.Dict(located.read_config().flags, source=str(located.config_file()))(app, commands, arguments)


SOURCES = (config.Env(_PREFIX, command=False), _from_file)
