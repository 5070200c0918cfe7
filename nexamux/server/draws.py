"""How replies are drawn, whatever the protocol, and the internal requests that draw them."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import UNSET, Meta, field

from nexamux.engine.profile import DEFAULTS, Defaults
from nexamux.engine.request import Request, Sampling
from nexamux.server import limits
from nexamux.server.prompts import Prompts

_Bias = Annotated[float, Meta(ge=-100, le=100)]


class Draws(Defaults, kw_only=True):
    """A field left `UNSET` takes the name's default. Ranges are checked when msgspec decodes or converts."""

    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    ignore_eos: bool = False
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=limits.BIASED_TOKENS)] = field(
        default_factory=dict
    )

    def requests(
        self, prompts: Prompts, top_logprobs: int | None = None, score_prompt: bool = False
    ) -> Sequence[Request]:
        """By prompt, then by draw. Each draw has a seed of its own, or all would agree."""
        profile = prompts.served.profile
        fields = {name: profile[name] for name in DEFAULTS if name in profile}
        fields |= {name: value for name in DEFAULTS if (value := getattr(self, name)) is not UNSET}
        max_tokens, stop, seed = fields.pop("max_tokens", -1), fields.pop("stop", []), fields.pop("seed", -1)
        fields |= {"top_k": max(fields.get("top_k", 0), 0), "logit_bias": self.logit_bias}
        return [
            Request(
                tokens,
                Sampling(seed=None if seed == -1 else (seed + draw) % 2**64, **fields),
                max_tokens=None if max_tokens == -1 else max_tokens,
                stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
                ignore_eos=self.ignore_eos,
                top_logprobs=top_logprobs,
                score_prompt=score_prompt,
                continues_text=prompts.continues_text,
                stop_tokens=prompts.stop_tokens,
                layout=prompts.layout,
                constraint=prompts.constraint,
                call=prompts,
            )
            for tokens in prompts.tokens
            for draw in range(self.n)
        ]
