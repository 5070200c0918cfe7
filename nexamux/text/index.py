"""A read-only map from strings to numbers in about 14 bytes an entry, where a dict takes over 100."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_BUCKET_BITS = 16
_BUCKETS = 1 << _BUCKET_BITS
_SHIFT = 64 - _BUCKET_BITS


class StringIndex:
    """Keeps only each key's 64-bit hash, so one look-up in 10**13 or so could find the wrong entry.

    It hashes UTF-8 because `hash(str)` reads a string's storage, in which "ab" and U+6261 are the same.
    """

    def __init__(self, keys: Iterable[str], values: NDArray[np.integer]) -> None:
        hashes = np.fromiter(map(hash, map(str.encode, keys)), np.int64, len(values))
        hashes, first_places = np.unique(hashes, return_index=True)
        starts = np.searchsorted((hashes >> _SHIFT) + _BUCKETS // 2, np.arange(_BUCKETS + 1))
        # Views give plain ints, several times faster than NumPy gives scalars.
        self._hashes = hashes.data
        self._values = values[first_places].astype(np.int32).data
        self._starts = starts.astype(np.int32).data
        self.nbytes = self._hashes.nbytes + self._values.nbytes + self._starts.nbytes

    def get(self, key: str) -> int | None:
        wanted = hash(key.encode())
        bucket = (wanted >> _SHIFT) + _BUCKETS // 2
        end = self._starts[bucket + 1]
        place = bisect_left(self._hashes, wanted, self._starts[bucket], end)
        return self._values[place] if place < end and self._hashes[place] == wanted else None
