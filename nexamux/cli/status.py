"""`nexamux status`."""

from json import dumps, loads

import msgspec
from rich.console import Console

from nexamux.cli import defaults
from nexamux.cli.connection import Url, fetch_lines, not_a_daemon
from nexamux.cli.status_view import status_lines
from nexamux.status import Status

_PATIENCE_SECONDS = 30


def status(*, json: bool = False, url: Url = defaults.URL) -> None:
    """Show what holds the daemon's budget.

    Parameters
    ----------
    json
        Print the body of GET /status instead.
    """
    body = b"".join(fetch_lines(url, "/status", timeout=_PATIENCE_SECONDS))
    try:
        report = msgspec.json.decode(body, type=Status)
    except msgspec.DecodeError:
        raise not_a_daemon(url) from None
    if json:
        print(dumps(loads(body), indent=2))
        return
    console = Console()
    console.print(*status_lines(report, console.width), sep="\n", soft_wrap=True)
