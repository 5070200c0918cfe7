"""The names that model files answer to."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-\d{5}$")


def lookup_key(name: str) -> str:
    key = unicodedata.normalize("NFC", name.strip()).casefold()
    return key.removesuffix(":latest").removesuffix(".gguf")


def printable(text: str) -> str:
    """File names may hold bytes that are not UTF-8, which JSON can't carry."""
    return text.encode(errors="replace").decode()


def names_of(path: Path) -> Iterator[str]:
    """NAME, then FOLDER/NAME, and so on up to the root."""
    name = printable(_SPLIT_SUFFIX.sub("", path.name[:-5] if path.suffix.lower() == ".gguf" else path.name))
    yield name
    for folder in reversed(path.parent.parts[1:]):
        name = f"{printable(folder)}/{name}"
        yield name


def listed_names(paths: Collection[Path]) -> dict[Path, str]:
    """Each file's shortest name that no other answers to. Files that differ only in letter case get
    their full names, which look-up tries first, as they are."""
    users = Counter(lookup_key(name) for path in paths for name in names_of(path))
    return {
        path: next(
            (name for name in names_of(path) if users[lookup_key(name)] == 1),
            printable(f"{path.parent}/{path.name}"),
        )
        for path in paths
    }
