"""The fields that OpenAI's two completion routes share, and the internal requests that they make."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from nexamux.engine.request import Request, Sampling
from nexamux.server import limits
from nexamux.server.bodies import Unsupported

UNSUPPORTED: Unsupported = {
    "response_format": ({}, {"type": "text"}),
    "suffix": ("",),
    # Other local servers' extensions.
    "grammar": ("",),
    "json_schema": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "structured_outputs": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "use_beam_search": (False,),
    "mirostat": (0,),
    "typical_p": (1,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
}

TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
_Count = Annotated[int, Meta(ge=-1)]  # -1 is how some clients say "no limit"
_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]
_Stop = Annotated[str, Meta(max_length=limits.STOP_CHARACTERS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Struct, kw_only=True):
    model: Annotated[str, Meta(max_length=4096)]
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    max_tokens: _Count = -1
    max_completion_tokens: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.STOP_STRINGS)] = []
    ignore_eos: bool = False
    seed: int = -1  # -1 draws one
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_k: _Count = 0
    top_p: _Probability = 1.0
    min_p: _Probability = 0.0
    repeat_penalty: _RepeatPenalty | None = None
    repetition_penalty: _RepeatPenalty = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=limits.BIASED_TOKENS)] = {}

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def request(self, prompt: Sequence[int], draw: int) -> Request:
        """The request for one of a prompt's `n` draws. Each has a seed of its own, or all would agree."""
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        sampling = Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty or self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=None if self.seed == -1 else (self.seed + draw) % 2**64,
        )
        return Request(
            prompt,
            sampling,
            max_tokens=None if max_tokens == -1 else max_tokens,
            stop=[text for text in stop if text],
            ignore_eos=self.ignore_eos,
        )
