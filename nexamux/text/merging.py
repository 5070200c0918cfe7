"""The merge loop that BPE and SentencePiece share."""

from collections.abc import Callable
from heapq import heappop, heappush

import numpy as np

from nexamux.text.index import StringIndex
from nexamux.text.settings import MERGES
from nexamux.weights.file import ModelFile

Rank = Callable[[str, str], int | None]


def listed_ranks(file: ModelFile) -> tuple[Rank, int]:
    """A pair's place among the file's merges, and the bytes that this takes."""
    ranks = StringIndex(file.each_string(MERGES), np.arange(file.array_length(MERGES)))
    return lambda left, right: ranks.get(f"{left} {right}"), ranks.nbytes


def merge(word: str, rank_of: Rank) -> list[str]:
    """Starting from characters, joins the lowest-ranked neighbours, leftmost first, until none has a rank."""
    # A piece is kept where its first character was; the other places it covers are empty.
    pieces = list(word)
    previous = list(range(-1, len(word)))
    pairs: list[tuple[int, int, str, str]] = []

    def offer(left: int, right: int) -> None:
        rank = rank_of(pieces[left], pieces[right])
        if rank is not None:
            heappush(pairs, (rank, left, pieces[left], pieces[right]))

    for place in range(len(word) - 1):
        offer(place, place + 1)
    while pairs:
        _, place, left, right = heappop(pairs)
        middle = place + len(left)
        if pieces[place] != left or pieces[middle] != right:
            continue  # one of the two has since joined something else
        pieces[place], pieces[middle] = left + right, ""
        end = middle + len(right)
        previous[end] = place
        if place > 0:
            offer(previous[place], place)
        if end < len(word):
            offer(place, end)
    return [piece for piece in pieces if piece]
