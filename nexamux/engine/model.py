"""A file that has passed every check its header allows, and so can be served."""

from pathlib import Path

from nexamux.backends.cpu.embedding import Embedding
from nexamux.backends.device import Device
from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.engine.request import Request
from nexamux.errors import ModelError, RequestError
from nexamux.memory.fit import smallest_budget, tokens_that_fit
from nexamux.memory.pager import Tenant
from nexamux.models import load_model
from nexamux.sizes import format_bytes
from nexamux.text.tokenizer import check_tokenizer
from nexamux.weights.file import ModelFile


class Model(Tenant):
    def __init__(self, path: Path, device: Device, context: int | None) -> None:
        file = ModelFile(path)
        network = load_model(file)
        self.vocabulary = network.embedding.rows
        if (tokens := check_tokenizer(file)) != self.vocabulary:
            raise ModelError(f"Its tokenizer has {tokens} tokens, but its embedding has {self.vocabulary}.")
        super().__init__(path.stem, device, network.program, file)
        self.embedding = Embedding(file, network.embedding)
        self._context_limit = min(network.trained_context, context or network.trained_context)
        self.context_length = min(self._context_limit, tokens_that_fit(self.costs, device.budget_bytes))

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        for field, tokens in (("prompt", request.prompt), ("logit_bias", request.sampling.logit_bias)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
                raise RequestError(f"{field} holds a token id outside 0 to {self.vocabulary - 1}.", field)
        needed = len(request.prompt) + (request.max_tokens != 0)
        if needed > self.context_length:
            raise self._too_long(len(request.prompt), needed)

    def _too_long(self, prompt_tokens: int, needed: int) -> RequestError:
        if needed > self._context_limit:
            advice = ""
        else:
            smallest = format_bytes(smallest_budget(self.device, self.program, needed), round_up=True)
            growth = format_bytes(self.costs.kv_block_bytes * 1024 // KV_BLOCK_TOKENS)
            advice = (
                f" The smallest budget that runs this prompt is {smallest}; 1,024 more tokens take {growth}."
            )
            if not self.context_length:
                budget = format_bytes(self.device.budget_bytes)
                message = f"The budget of {budget} is too small for {self.name}.{advice}"
                return RequestError(message, "model", "budget_too_small")
        return RequestError(
            f"The prompt has {prompt_tokens} tokens, but the usable context of {self.name} is "
            f"{self.context_length}, the reply included.{advice}",
            "prompt",
            "context_length_exceeded",
        )
