"""The fields that OpenAI's two completion routes share, and the internal requests that they make."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from nexamux.engine.profile import DEFAULTS, Count, Defaults, Name, Profile, RepeatPenalty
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
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Defaults, kw_only=True):
    model: Name
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    max_completion_tokens: Count | UnsetType = UNSET
    repetition_penalty: RepeatPenalty | UnsetType = UNSET
    ignore_eos: bool = False
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=limits.BIASED_TOKENS)] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not UNSET:
            self.max_tokens = self.max_completion_tokens
        if self.repeat_penalty is UNSET:
            self.repeat_penalty = self.repetition_penalty

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def request(self, prompt: Sequence[int], draw: int, profile: Profile) -> Request:
        """The request for one of a prompt's `n` draws. Each has a seed of its own, or all would agree."""
        fields = {name: profile[name] for name in DEFAULTS if name in profile}
        fields |= {name: value for name in DEFAULTS if (value := getattr(self, name)) is not UNSET}
        max_tokens, stop, seed = fields.pop("max_tokens", -1), fields.pop("stop", []), fields.pop("seed", -1)
        sampling = Sampling(
            top_k=max(fields.pop("top_k", 0), 0),
            logit_bias=self.logit_bias,
            seed=None if seed == -1 else (seed + draw) % 2**64,
            **fields,
        )
        return Request(
            prompt,
            sampling,
            max_tokens=None if max_tokens == -1 else max_tokens,
            stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
            ignore_eos=self.ignore_eos,
        )
