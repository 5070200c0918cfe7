"""RoPE's frequencies, with linear or YaRN scaling."""

from math import ceil, floor, isfinite, log, pi

import numpy as np

from nexamux.backends.ops import Rope
from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import Tensor

_SCALING_KEYS = {"type", "factor", "attn_factor", "original_context_length", "finetuned"}


def read_rope(
    file: ModelFile, architecture: str, rotated: int, interleaved: bool, divisors: Tensor | None
) -> Rope:
    prefix = f"{architecture}.rope."

    def number(name: str, default: float, above: float = 0.0) -> float:
        value = file.get(prefix + name, float, 0.0) or default  # writers store 0 for "not set"
        if not (isfinite(value) and value > above):
            raise ModelError(f"{prefix}{name} is {value}, but must be above {above:g}.")
        return value

    for key in file.metadata:
        if key.startswith(prefix + "scaling.") and key.removeprefix(prefix + "scaling.") not in _SCALING_KEYS:
            raise ModelError(f"It sets {key[:80]!r}, which is not supported.")

    base = number("freq_base", 10_000.0, above=1.0)
    pairs = np.arange(rotated // 2)
    frequencies = base ** (-2 * pairs / rotated)
    if divisors:
        values = np.frombuffer(file.read(divisors.offset, divisors.nbytes), np.float32)
        if not (values > 0).all():
            raise ModelError(f"{divisors.name} holds values that are not positive.")
        frequencies = frequencies / values

    factor = number("scaling.factor", number("scale_linear", 1.0))
    magnitude = number("scaling.attn_factor", 1.0)
    match file.get(prefix + "scaling.type", str, "linear"):
        case "none":
            pass
        case "linear":
            frequencies = frequencies / factor
        case "yarn":
            original = number(
                "scaling.original_context_length", file.get(f"{architecture}.context_length", int)
            )

            def pair_that_turns(times: float) -> float:
                return rotated * log(original / (2 * pi * times)) / (2 * log(base))

            low, high = max(0, floor(pair_that_turns(32))), min(rotated - 1, ceil(pair_that_turns(1)))
            ramp = np.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
            frequencies = frequencies * (1 - ramp + ramp / factor)
            magnitude *= 1 + 0.1 * log(max(factor, 1.0))
        case other:
            raise ModelError(f"Its RoPE scaling, {other[:64]!r}, is not supported.")
    return Rope(frequencies, interleaved, magnitude)
