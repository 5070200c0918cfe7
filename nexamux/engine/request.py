"""The one internal request that every protocol translates to, and the events that answer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nexamux.errors import NexaMuxError
from nexamux.text.constraint import Constraint
from nexamux.text.conversation import Part
from nexamux.text.layout import Layout

Ending = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None runs to the end of the context; 0 only reads the prompt
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None scores nothing; 0 scores only the token itself
    score_prompt: bool = False  # needs top_logprobs
    continues_text: bool = True  # false for a fresh reply, which starts without SentencePiece's space
    stop_tokens: frozenset[int] = frozenset()  # beside the vocabulary's own
    layout: Layout | None = None  # with none, all of the reply is content
    constraint: Constraint | None = None  # at the start of its grammar; never advanced
    call: object = field(default_factory=object, compare=False)  # one object for those that came together


@dataclass(frozen=True, slots=True)
class Score:
    """Log-probabilities under the model, before any sampling setting."""

    logprob: float
    top: Sequence[tuple[int, float]]  # (token, logprob), likeliest first


@dataclass(frozen=True, slots=True)
class PromptScored:
    """Comes first, if asked for: a score for each prompt token but the first."""

    scores: Sequence[Score]


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token. An end-of-text token is counted in `Finished` but not sent."""

    id: int
    parts: Sequence[Part]  # newly safe to show: none inside a character, a possible marker or stop string
    score: Score | None


@dataclass(slots=True)
class Timing:
    """Where a request's time went. A step that it shares with others counts in full."""

    queued_seconds: float = 0.0
    paging_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Finished:
    reason: Ending
    parts: Sequence[Part]  # what was still held back
    completion_tokens: int
    cached_tokens: int
    stop_string: str | None = None  # the one that ended it
    timing: Timing = field(default_factory=Timing, compare=False)


@dataclass(frozen=True, slots=True)
class Failed:
    error: NexaMuxError


Event = PromptScored | Token | Finished | Failed
