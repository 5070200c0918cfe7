"""The `cluster` setting, as people write it."""

import ipaddress
import re
from dataclasses import dataclass

from nexamux.errors import NexaMuxError

PORT = 6379  # Ray's own default
MOST_LOCAL_NODES = 16

_LOCAL = re.compile(r"local(?:\s*[:=\s]\s*(.*))?", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[[0-9a-f]*:[0-9a-f:.]+\]|\w[\w.-]{0,252})(?:\s*:\s*([0-9]{1,5}))?", re.ASCII)
_WRAPPING = " \t\r\n\xa0\ufeff\u200b'\"\u2018\u2019\u201c\u201d"
_EXAMPLES = "write the head's address, as in 10.0.0.1 or 10.0.0.1:6379, or local:2 to try it on this machine"


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int = PORT

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Local:
    """A cluster that lasts as long as the process that starts it, on loopback."""

    nodes: int


def parse_cluster(text: str) -> Address | Local:
    cleaned = text.strip(_WRAPPING).lower()
    if not (local := _LOCAL.fullmatch(cleaned)):
        return parse_address(text)
    if not (re.fullmatch("[0-9]{1,4}", local[1] or "") and 1 <= int(local[1]) <= MOST_LOCAL_NODES):
        raise NexaMuxError(
            f"{text[:80]!r} needs a number of nodes from 1 to {MOST_LOCAL_NODES}, as in local:2."
        )
    return Local(int(local[1]))


def parse_address(text: str, smallest_port: int = 1) -> Address:
    cleaned = text.strip(_WRAPPING).lower()
    if cleaned.startswith("ray://"):
        raise NexaMuxError(f"{text[:80]!r} is Ray's client proxy; give the head's own port, usually {PORT}.")
    cleaned = re.sub("^(https?|tcp|grpc)://", "", cleaned).rstrip("/")
    if cleaned.count(":") > 1 and _is_ipv6(cleaned):
        return Address(cleaned)
    match = _HOST_AND_PORT.fullmatch(cleaned)
    host = match[1].strip("[]") if match else ""
    if not match or host in ("auto", "local") or host.isdigit() or not _is_host(host):
        raise NexaMuxError(f"{text[:80]!r} is not a cluster; {_EXAMPLES}.")
    if not smallest_port <= (port := int(match[2] or PORT)) <= 65535:
        raise NexaMuxError(f"{text[:80]!r} has no port between 1 and 65535.")
    return Address(host, port)


def _is_host(host: str) -> bool:
    return _is_ipv6(host) if ":" in host else all(0 < len(part) < 64 for part in host.rstrip(".").split("."))


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
