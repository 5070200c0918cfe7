"""What a model's file holds, as a digest. One is kept on disk for as long as the file's stamp stays."""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from weakref import WeakValueDictionary

import platformdirs

from nexamux.backends import linux
from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile
from nexamux.weights.part import CHANGED, Part

_PIECE_BYTES = 8 << 20
_MOST_THREADS = 4

_turns: "WeakValueDictionary[str, Lock]" = WeakValueDictionary()


def identity_of(file: ModelFile) -> str:
    """The same only for the very same files, unchanged, on the same machine."""
    return hashlib.sha256(repr((linux.boot_id(), *map(_stamp, file.parts))).encode()).hexdigest()


def digest_of(file: ModelFile) -> str:
    digest = hashlib.sha256(" ".join(map(_digest_of_part, file.parts)).encode()).hexdigest()
    if file.changed():
        raise ModelError(CHANGED)
    return digest


def _stamp(part: Part) -> str:
    status = part.opened
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest_of_part(part: Part) -> str:
    name = hashlib.sha256(os.fsencode(os.path.realpath(part.path))).hexdigest()
    note = platformdirs.user_cache_path("nexamux") / "digests" / name
    # Several nodes ask for one file at once, and one reading serves them all.
    with _turns.setdefault(name, Lock()):
        return _noted(note, part) or _hash(note, part)


def _noted(note: Path, part: Part) -> str | None:
    with suppress(OSError, UnicodeError):
        if found := re.fullmatch(f"{_stamp(part)} ([0-9a-f]{{64}})", note.read_text()):
            return found[1]
    return None


def _hash(note: Path, part: Part) -> str:
    with ThreadPoolExecutor(min(len(linux.allowed_cpus()), _MOST_THREADS), "hasher") as threads:
        pieces = threads.map(partial(_hash_piece, part), range(0, part.size, _PIECE_BYTES))
        digest = hashlib.sha256(b"".join(pieces)).hexdigest()
    if part.changed():
        raise ModelError(CHANGED)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{_stamp(part)} {digest}")
    return digest


def _hash_piece(part: Part, start: int) -> bytes:
    return hashlib.sha256(part.read(start, min(_PIECE_BYTES, part.size - start))).digest()
