"""RoPE's frequencies, with linear, Llama 3, YaRN or LongRoPE scaling."""

from math import ceil, floor, log, pi

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.ops import Rope
from nexamux.errors import ModelError
from nexamux.models.inventory import Inventory
from nexamux.models.settings import Settings

_USUAL_BASE = 10_000.0
_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


def read_rope(settings: Settings, tensors: Inventory, rotated: int, interleaved: bool) -> Rope:
    base = settings.number("rope.freq_base", _USUAL_BASE, above=1.0)
    context = settings.get("context_length", int)
    original = settings.number("rope.scaling.original_context_length", context)
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    frequencies = _frequencies(base, rotated)

    if is_longrope := _LONG in tensors:
        # One set serves every position. To switch at some length would change the keys already stored.
        frequencies /= _divisors(tensors, _LONG if context > original else _SHORT, rotated)
        tensors.skip([_LONG, _SHORT])
    elif "rope_freqs.weight" in tensors:
        frequencies /= _divisors(tensors, "rope_freqs.weight", rotated)

    match settings.get("rope.scaling.type", str, "linear"):
        case "none":
            pass
        case "longrope":
            if not is_longrope:
                raise ModelError(f"Its RoPE scaling is longrope, but {_LONG} is missing.")
        case "linear":
            frequencies /= factor
        case "yarn":

            def pair_that_turns(name: str, usual_times: float) -> float:
                times = settings.number(f"rope.scaling.yarn_beta_{name}", usual_times)
                return rotated * (log(original / (2 * pi)) - log(times)) / (2 * log(base))

            low = max(0, floor(pair_that_turns("fast", 32)))
            high = min(rotated - 1, ceil(pair_that_turns("slow", 1)))
            ramp = np.clip((np.arange(rotated // 2) - float(low)) / max(high - low, 1e-3), 0, 1)
            frequencies *= 1 - ramp + ramp / factor
            growth = 0.1 * log(max(factor, 1.0))
            magnitude *= (1 + growth) / (1 + growth * settings.number("rope.scaling.yarn_log_multiplier", 0))
        case other:
            raise ModelError(f"Its RoPE scaling, {other[:64]!r}, is not supported.")
    return Rope(frequencies, interleaved, magnitude)


def local_rope(settings: Settings, rotated: int) -> Rope:
    """A window never gets longer, so its RoPE is never scaled."""
    return Rope(_frequencies(settings.number("rope.freq_base_swa", _USUAL_BASE, above=1.0), rotated), False)


def _frequencies(base: float, rotated: int) -> NDArray[np.float64]:
    return np.asarray(base ** (-2 * np.arange(rotated // 2) / rotated))


def _divisors(tensors: Inventory, name: str, rotated: int) -> NDArray[np.float32]:
    values = tensors.values(name, rotated // 2)
    if not (values > 0).all():
        raise ModelError(f"{name} holds values that are not positive.")
    return values
