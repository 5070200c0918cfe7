"""Where requests' time goes, and how fast each model runs. Pure: the engine reads the clock."""

from collections.abc import Iterable
from dataclasses import dataclass

from nexamux.engine.scheduler import Progress

_FADE = 0.9  # a step's share of a speed halves in about 7 steps


@dataclass(slots=True)
class Meter:
    tokens: int = 0  # since start
    _recent_tokens: float = 0.0
    _recent_seconds: float = 0.0
    _until: float = 0.0

    @property
    def speed(self) -> float:
        return self._recent_tokens / self._recent_seconds if self._recent_seconds else 0.0

    def add(self, tokens: int, began: float, ended: float) -> None:
        """Time in which several steps were in flight counts once."""
        seconds, self._until = ended - max(began, self._until), ended
        self._recent_tokens = self._recent_tokens * _FADE + tokens
        self._recent_seconds = self._recent_seconds * _FADE + seconds


def charge_time(sequences: Iterable[Progress], began: float, ended: float, paging_seconds: float) -> None:
    """For those in one step. Whatever time passed outside their steps, they spent queued."""
    for sequence in sequences:
        timing, start = sequence.timing, max(began, sequence.timed_until)
        timing.queued_seconds += start - sequence.timed_until
        paging = min(paging_seconds, ended - start)  # its last step may have been in flight too
        timing.paging_seconds += paging
        if sequence.computed < sequence.prompt_tokens:
            timing.prefill_seconds += ended - start - paging
        else:
            timing.decode_seconds += ended - start - paging
        sequence.timed_until = ended
