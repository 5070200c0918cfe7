"""The settings that concern a node of a cluster."""

from cyclopts import CycloptsError

from nexamux.cli import defaults
from nexamux.cli.daemon import parse_settings
from nexamux.cli.settings import Settings
from nexamux.cluster.settings import NodeSettings, Terms
from nexamux.errors import NexaMuxError


def node_settings(settings: Settings) -> NodeSettings:
    return NodeSettings(
        models=tuple(str(path.expanduser().absolute()) for path in settings.models),
        budget=settings.budget,
        host_budget=settings.host_budget,
        cache_budget=settings.cache_budget,
        backend=settings.backend,
        devices=settings.devices,
        threads=settings.threads,
        usual_folder=str(defaults.models_folder()),
    )


def terms_of(settings: Settings, measure: bool = True) -> Terms:
    daemons = node_settings(settings).over(NodeSettings())
    return Terms(daemons, read_own_settings, settings.stuck_timeout, measure)


def read_own_settings() -> NodeSettings:
    """On a node: from its variables and its config file."""
    try:
        return node_settings(parse_settings([]))
    except CycloptsError as error:
        raise NexaMuxError(" ".join(str(error).splitlines())) from None
