"""Chooses the next token: bias and penalties, then temperature, top-k, top-p and min-p."""

import random
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import isfinite, log

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.cpu.kernels import CData, best_isa, ffi, kernels_for, lib
from nexamux.engine.request import Sampling, Score
from nexamux.errors import ModelError
from nexamux.text.constraint import Constraint

Logits = NDArray[np.float32]

REPEAT_WINDOW = 64  # tokens that repeat_penalty looks back over, the prompt's included
_COLDEST = 1e-6  # below this a temperature is greedy
_NOT_FINITE = "The model's output is not finite, so its weights are probably damaged."


class Sampler:
    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._kernels = kernels_for(best_isa())
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self._random, self._position = random.Random(0), -1
        self._counts: Counter[int] = Counter()  # of generated tokens
        penalties = (settings.presence_penalty, settings.frequency_penalty, settings.repeat_penalty - 1)
        self._raises = min(penalties) < 0 or max(settings.logit_bias.values(), default=0) > 0

    def choose(self, logits: Logits, tokens: Sequence[int], constraint: Constraint | None = None) -> int:
        """The token to follow `tokens`. Most choices fit a grammar anyway, so only the others cost a mask."""
        if self._position != len(tokens) and self._settings.temperature >= _COLDEST:
            self._position = len(tokens)  # each has its own numbers, so that any machine can draw its token
            self._random.seed(self._position << 64 | self._seed)
        logits = self._adjusted(logits, tokens)
        token = self._pick(logits)
        if constraint and not constraint.allows(token):
            token = self._pick(np.where(constraint.allowed(), logits, np.float32(-np.inf)))
        self._counts[token] += 1
        return token

    def candidates(self, choices: int) -> int:
        """How many of a row's largest logits settle each of the next `choices` tokens; 0 if it takes all.

        A token that is pushed down makes way for one more. One that is pushed up could come from anywhere.
        """
        settings = self._settings
        kept = 1 if settings.temperature < _COLDEST else settings.top_k
        if not kept or self._raises:
            return 0
        counted = (
            len(self._counts) + choices - 1 if settings.presence_penalty or settings.frequency_penalty else 0
        )
        return kept + len(settings.logit_bias) + REPEAT_WINDOW * (settings.repeat_penalty != 1) + counted

    def chooser(self) -> Callable[[Logits, int], int] | None:
        """`choose` for another machine, from a row and its token's position; None if earlier tokens matter.

        Given a row that is -inf but for that token, `choose` can only agree.
        """
        settings = self._settings
        if settings.presence_penalty or settings.frequency_penalty or settings.repeat_penalty != 1:
            return None
        return partial(_choose_at, replace(settings, seed=self._seed))

    def score(self, logits: Logits, token: int, alternatives: int) -> Score:
        _, largest, total = self._weigh(logits, 1.0)
        offset = largest + log(total)
        top = self._top(logits, min(alternatives, len(logits)))
        return Score(float(logits[token]) - offset, [(int(i), float(logits[i]) - offset) for i in top])

    def _pick(self, logits: Logits) -> int:
        settings = self._settings
        if settings.temperature < _COLDEST or settings.top_k == 1:
            token = int(logits.argmax())  # NaN counts as the largest
            if not isfinite(logits[token]):
                raise ModelError(_NOT_FINITE)
            return token
        if 0 < settings.top_k < len(logits):
            if not isfinite(logits.max()):
                raise ModelError(_NOT_FINITE)
            candidates = self._top(logits, settings.top_k)
            return int(candidates[self._draw(logits[candidates])])
        return self._draw(logits)

    def _adjusted(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        settings = self._settings
        counted = self._counts and (settings.presence_penalty or settings.frequency_penalty)
        if not (counted or settings.logit_bias or settings.repeat_penalty != 1):
            return logits
        logits = logits.copy()
        if settings.repeat_penalty != 1:
            recent = np.array(tokens[-REPEAT_WINDOW:])
            values = logits[recent]
            logits[recent] = np.where(
                values > 0, values / settings.repeat_penalty, values * settings.repeat_penalty
            )
        if counted:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if settings.logit_bias:
            logits[list(settings.logit_bias)] += np.fromiter(settings.logit_bias.values(), np.float32)
        return logits

    def _draw(self, logits: Logits) -> int:
        """Finds the nucleus without sorting: draw a token, and if those likelier than it already reach
        top_p, it lies outside, so draw again among them."""
        settings, kernels, count = self._settings, self._kernels, len(logits)
        weights, _, total = self._weigh(logits, 1 / settings.temperature)
        floor, above_floor = 0.0, total
        if settings.min_p:
            floor = float(np.nextafter(np.float32(settings.min_p), np.float32(0)))  # the likeliest weighs 1
            above_floor = lib.nx_weight_above(kernels, weights, count, floor)
        while True:
            token: int = lib.nx_pick(kernels, weights, count, floor, self._random.random() * above_floor)
            if settings.top_p >= 1:
                return token
            floor = weights[token]
            above_floor = lib.nx_weight_above(kernels, weights, count, floor)
            if above_floor < settings.top_p * total or not above_floor:
                return token

    def _weigh(self, logits: Logits, sharpness: float) -> tuple[CData, float, float]:
        weights = ffi.from_buffer("float[]", np.empty_like(logits))
        result = lib.nx_weigh(
            self._kernels, ffi.from_buffer("float[]", logits), len(logits), sharpness, weights
        )
        if not isfinite(result.total):
            raise ModelError(_NOT_FINITE)
        return weights, result.largest, result.total

    def _top(self, logits: Logits, wanted: int) -> NDArray[np.int32]:
        indices = np.empty(wanted, np.int32)
        values = ffi.from_buffer("float[]", logits)
        lib.nx_top(self._kernels, values, len(logits), wanted, ffi.from_buffer("int32_t[]", indices))
        return indices


def _choose_at(settings: Sampling, logits: Logits, position: int) -> int:
    return Sampler(settings).choose(logits, range(position))
