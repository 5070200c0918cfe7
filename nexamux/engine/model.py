"""A file that has passed every check its header allows, and so can be served."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import cast

from nexamux.backends.cpu.embedding import Embedding
from nexamux.backends.device import Device
from nexamux.backends.program import KVType
from nexamux.engine.meters import Meter
from nexamux.engine.options import ModelOptions
from nexamux.engine.request import Request
from nexamux.errors import ModelError, RequestError
from nexamux.memory.fit import Footprint, held_window, smallest_budget
from nexamux.memory.memory import Memory
from nexamux.memory.spread import Spread
from nexamux.models import load_model
from nexamux.sizes import format_bytes
from nexamux.text.tokenizer import check_tokenizer
from nexamux.weights.file import ModelFile


class Model(Spread):
    def __init__(
        self, path: Path, memory: Memory, context: int | None = None, kv_type: KVType = "f16"
    ) -> None:
        file = ModelFile(path)
        network = load_model(file)
        self.vocabulary = network.embedding.rows
        if (tokens := check_tokenizer(file)) != self.vocabulary:
            raise ModelError(f"Its tokenizer has {tokens} tokens, but its embedding has {self.vocabulary}.")
        # Stored vectors must stay comparable whatever the settings, and their KV is brief.
        program = network.program if network.pooling else replace(network.program, kv_type=kv_type)
        super().__init__(path.stem, memory, program, file)
        self.embedding = Embedding(file, network.embedding, network.positions, network.token_types)
        self.pooling = network.pooling  # if it has one it embeds, and otherwise it generates
        self.dimensions = program.hidden.width
        self.options = ModelOptions()
        self.retired = False  # no longer offered: forgotten once its last request ends
        self.last_used: float | None = None  # None until it runs, and once it is unloaded
        self.keep_seconds: float | None = None  # in place of its TTL, until it is unloaded
        self.prefill, self.decode = Meter(), Meter()
        self._trained_context = network.trained_context
        self._default_context = context or network.trained_context

    @property
    def ttl(self) -> float | None:
        seconds = self.options.ttl if self.keep_seconds is None else self.keep_seconds
        return None if self.pinned or seconds == inf else seconds

    @property
    def has_ttl(self) -> bool:
        """Even one of never."""
        return self.keep_seconds is not None or self.options.ttl is not None

    @property
    def expiry(self) -> float | None:
        used, ttl = self.last_used, self.ttl
        return None if used is None or ttl is None else used + ttl

    @property
    def device(self) -> Device:
        """That runs its first layer."""
        return self.parts[0].pager.device

    @property
    def context_length(self) -> int:
        """Memory that another program has taken still counts, since it may come back."""
        return self.most_tokens(shrunk=False)

    @property
    def context_limit(self) -> int:
        return min(self._trained_context, self.options.context or self._default_context)

    def check(self, request: Request) -> None:
        self.check_generates()
        if not request.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        for field, tokens in (("prompt", request.prompt), ("logit_bias", request.sampling.logit_bias)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
                raise RequestError(f"{field} holds a token id outside 0 to {self.vocabulary - 1}.", field)
        self.check_room(len(request.prompt), len(request.prompt) + (request.max_tokens != 0))

    def check_generates(self) -> None:
        if self.pooling:
            message = f"{self.name} is an embedding model, so it can't generate text."
            raise RequestError(message, "model", "model_not_supported")

    def check_embeds(self) -> None:
        if not self.pooling:
            message = f"{self.name} has no pooling, so it can't embed; use an embedding model."
            raise RequestError(message, "model", "model_not_supported")

    def check_text(self, tokens: Sequence[int], subject: str = "The text") -> None:
        if not tokens:
            raise RequestError(f"{subject} is empty.", "prompt")
        self.check_room(len(tokens), len(tokens), subject)

    def check_room(self, prompt_tokens: int, needed: int, subject: str = "The prompt") -> None:
        if needed > self.context_length:
            raise self._too_long(prompt_tokens, needed, subject)

    def _too_long(self, prompt_tokens: int, needed: int, subject: str) -> RequestError:
        if needed > self.context_limit:
            advice = ""
        else:
            devices = [self.memory.pagers[at] for at in (*self.memory.usable, *self.memory.awaited)]
            pager = devices[0]
            device, pins = pager.device, pager.pinned_bytes
            smallest = format_bytes(smallest_budget(device, self.program, needed, pins, self.pinned), True)
            prints = [Footprint.of(part.costs, held_window(self.program)) for part in self.parts]
            growth = sum(each.bytes_for(needed + 1024) - each.bytes_for(needed) for each in prints)
            alone = f" on {device.name} alone" if len(self.memory.pagers) > 1 else ""
            beside = f", with {format_bytes(pins)} pinned" if pins else ""
            more = f"; 1,024 more tokens take {format_bytes(growth)}"
            more *= bool(growth and not self.program.encoder_context)
            advice = f" The smallest budget that runs this prompt{alone} is {smallest}{beside}{more}."
            if not self.context_length:
                budget = " + ".join(format_bytes(each.device.budget_bytes) for each in devices)
                message = f"The budget of {budget} is too small for {self.name}.{advice}"
                return RequestError(message, "model", "budget_too_small")
        return RequestError(
            f"{subject} has {prompt_tokens} tokens, but the usable context of {self.name} is "
            f"{self.context_length}{'' if self.pooling else ', the reply included'}.{advice}",
            "prompt",
            "context_length_exceeded",
        )


def served(copy: Spread) -> Model:
    """The model that this is, or is a replica of."""
    return cast(Model, copy.origin)
