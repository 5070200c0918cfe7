"""Text from files, models and clients is shown, never obeyed."""

import logging
import re

# Control characters, line separators and the marks that reverse the direction of text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spells out each control character that isn't in `keep`, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """Only a traceback may take more than one line."""
        return printable(super().format(record), keep="\n")


def log_to_stderr(layout: str = "%(message)s") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(layout, "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("nexamux").setLevel(logging.INFO)
