"""One request on its way: turns the logits of its steps into events."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from math import inf

from nexamux.backends.program import Store
from nexamux.engine.guesser import Guesser
from nexamux.engine.model import Model
from nexamux.engine.request import Ending, Event, Failed, Finished, PromptScored, Request, Score, Token
from nexamux.engine.sampler import Logits, Sampler
from nexamux.engine.scheduler import Progress
from nexamux.errors import NexaMuxError, RequestError
from nexamux.text.stream import TextStream
from nexamux.text.tokenizer import load_tokenizer

log = logging.getLogger(__name__)


class Generation(Progress):
    def __init__(
        self, model: Model, request: Request, emit: Callable[[Event], None], speculate: bool
    ) -> None:
        length = len(request.prompt)
        first_output = 0 if request.score_prompt else length - 1
        super().__init__(
            list(request.prompt), length, model=model, first_output=first_output, call=id(request.call)
        )
        self.served = model  # whichever replica runs it
        self.cached_tokens: int | None = None
        self.first_token_at = self.last_token_at = 0.0
        self.over = False
        self._request = request
        self._listener = emit
        tokenizer = load_tokenizer(model.file)
        self._stop_tokens = frozenset() if request.ignore_eos else tokenizer.stop_tokens | request.stop_tokens
        if model.program.window or model.program.block_bytes(Store.STATE):
            # The first end of a turn closes the system prompt.
            ends = (at for at, token in enumerate(self.tokens) if token in tokenizer.stop_tokens and at)
            self.opening_tokens = next(ends, 0)
        self._text = TextStream(tokenizer, request.stop, request.continues_text, request.layout)
        self._constraint = request.constraint.fresh() if request.constraint else None
        bias = {**request.sampling.logit_bias, **dict.fromkeys(tokenizer.suppressed, -inf)}
        self._sampler = Sampler(replace(request.sampling, logit_bias=bias))
        self._guesser = Guesser() if speculate else None
        self._prompt_scores: list[Score] = []
        wanted = model.context_length if request.max_tokens is None else length + request.max_tokens
        self._final_length = max(length, min(wanted, model.context_length))
        self._ask_for_candidates()

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self._text.reasoning_tokens

    def cancel(self) -> None:
        """From any thread. The engine drops it before its next step."""
        self.over = True

    def note_admission(self) -> None:
        """What a paused sequence finds of its own is not reused, nor is what it lost before replying."""
        if self.kv_blocks and not self.completion_tokens:
            earlier = self.computed if self.cached_tokens is None else self.cached_tokens
            self.cached_tokens = min(earlier, self.computed)

    def fail(self, error: NexaMuxError) -> None:
        if not self.over:
            self.over = True
            self._emit(Failed(error))

    def advance(self, count: int, rows: Logits) -> None:
        """Takes in a run of `count` tokens, and the logits of the last of them.

        Each token is sampled as it would be without guesses. A right guess only means that the next
        row of logits is already there.
        """
        guesses = iter(self.guesses)
        self.computed += count - len(rows)
        for logits in rows:
            self.computed += 1
            self.first_output += 1
            if self.first_output < self.prompt_tokens:
                self._prompt_scores.append(self._score(logits, self.tokens[self.first_output]))
                continue
            if self._request.score_prompt and self.first_output == self.prompt_tokens:
                self._emit(PromptScored(self._prompt_scores))
            if len(self.tokens) < self._final_length:
                self._extend(logits)
            if not self.over and len(self.tokens) == self._final_length:
                self._finish("length")
            if self.over or self.tokens[-1] != next(guesses, None):
                break
        if self._guesser and len(rows) and len(self.tokens) > self.prompt_tokens and not self.over:
            guessed = self._guesser.guess(self.tokens)
            if guessed and self._constraint:
                guessed = self._constraint.allowed_start(guessed)
            self.guesses = guessed[: self._final_length - len(self.tokens) - 1]
        if self.candidates:
            self._ask_for_candidates()

    def _ask_for_candidates(self) -> None:
        """A score needs every logit, and a grammar may forbid any number of the largest."""
        if self._request.top_logprobs is None and not self._constraint:
            self.candidates = self._sampler.candidates(1 + len(self.guesses))
            self.chooser = None if self.candidates else self._sampler.chooser()

    def _emit(self, event: Event) -> None:
        try:
            self._listener(event)
        except Exception:  # one caller's fault must not stop the engine
            log.exception("A request's listener failed, so it is cancelled.")
            self.cancel()

    def _extend(self, logits: Logits) -> None:
        try:
            if (token := self._text.forced_token()) is None:
                token = self._sampler.choose(logits, self.tokens, self._constraint)
            if self._constraint:
                self._constraint.advance(token)
        except RequestError as error:  # the grammar has outgrown its limits
            self.fail(error)
            return
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self.tokens.append(token)
        if token not in self._stop_tokens:
            score = None if self._request.top_logprobs is None else self._score(logits, token)
            self._emit(Token(token, self._text.push(token), score))
        complete = self._constraint and self._constraint.complete
        if token in self._stop_tokens or complete or self._text.stop_string is not None:
            self._finish("stop")

    def _score(self, logits: Logits, token: int) -> Score:
        return self._sampler.score(logits, token, self._request.top_logprobs or 0)

    def _finish(self, reason: Ending) -> None:
        self.over = True
        parts, met = self._text.finish(), self._text.stop_string
        self.ends_cleanly = met is None
        if met is not None:
            reason = "stop"
        elif reason == "stop" and self._text.made_calls:
            reason = "tool_calls"
        self._emit(Finished(reason, parts, self.completion_tokens, self.cached_tokens or 0, met, self.timing))
