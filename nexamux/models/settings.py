"""The metadata keys of a file's architecture. One that nothing asked for might change the answer."""

import re
from math import isfinite

from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile, T
from nexamux.weights.header import Array, quoted

LARGEST_WIDTH = 1 << 20
LONGEST_CONTEXT = 1 << 30

# These only describe, or repeat what the tensors' shapes say.
_DESCRIPTIVE = {
    "vocab_size",
    "vocab_size_unpadded",
    "tensor_data_layout",
    "use_parallel_residual",  # set by mistake in early Qwen files
    "normalize_embeddings",  # Ollama's; that is up to each request
    "classifier.output_labels",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "expert_used_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_shared_count",
    "ssm.inner_size",
    "rope.dimension_sections",  # for images: a text token has the same position in every section
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    *(f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "log_multiplier")),  # without YaRN
}
# The values that ask for what we do anyway. For any other key that is 0.
_NEUTRAL = {
    "expert_gating_func": (0, 1),  # softmax
    "expert_weights_norm": (True,),
    "norm_top_k_prob": (True,),  # Ollama's name for that
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.mscale": (0, 1),
    "ssm.v_head_reordered": (True,),  # Ollama's, for the usual order
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale"), (0, 1)),
}
# The keys that converters have used to pass other arithmetic off as a plain architecture's.
_ARITHMETIC = re.compile(r"[._]scale$|scaling|softcapping|clamp|alibi")


class Settings:
    """Keys are named without the architecture's prefix."""

    def __init__(self, file: ModelFile, architecture: str) -> None:
        self._file = file
        self._prefix = f"{architecture}."
        self._asked = set(_DESCRIPTIVE)
        self._arrays: dict[str, list[int]] = {}

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._file.metadata

    def key(self, name: str) -> str:
        return self._prefix + name

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Required, unless there is a default."""
        self._asked.add(name)
        key = self.key(name)
        return self._file.get(key, kind) if default is None else self._file.get(key, kind, default)

    def size(self, name: str, default: int | None = None, least: int = 1, most: int = LARGEST_WIDTH) -> int:
        return self._within(name, self.get(name, int, default), least, most)

    def number(self, name: str, default: float, above: float = 0.0) -> float:
        value = self.get(name, float, 0.0)
        if value and not (isfinite(value) and value > above):  # writers store 0 for "not set"
            raise ModelError(f"{self.key(name)} is {value}, but must be above {above:g}.")
        return value or default

    def is_array(self, name: str) -> bool:
        return isinstance(self._file.metadata.get(self.key(name)), Array)

    def by_layer(self, name: str, layers: int, default: int | None = None) -> list[int]:
        """One size for all, or an array with one for each. A layer that has no such part may have 0."""
        if not self.is_array(name):
            return [self.size(name, default, least=0)] * layers
        if name not in self._arrays:
            self._arrays[name] = self._read_array(name, layers)
        return self._arrays[name]

    def check_all_honoured(self, plain: bool) -> None:
        """A `plain` architecture gains no more settings, and converters have left notes in its files."""
        for key, value in self._file.metadata.items():
            name = key.removeprefix(self._prefix)
            if name == key or name in self._asked or value in _NEUTRAL.get(name, (0,)):
                continue
            if not plain or _ARITHMETIC.search(name):
                raise ModelError(f"It sets {quoted(key)}, which is not supported.")

    def _read_array(self, name: str, layers: int) -> list[int]:
        self._asked.add(name)
        key = self.key(name)
        if (count := self._file.array_length(key)) not in (layers, self.get("block_count", int)):
            raise ModelError(f"{key} has {count} entries for {layers} layers.")
        values = self._file.numbers(key)[:layers]
        if values.dtype.kind == "f":
            raise ModelError(f"{key} should hold integers.")
        return [self._within(name, int(value), 0, LARGEST_WIDTH) for value in values]

    def _within(self, name: str, value: int, least: int, most: int) -> int:
        if not least <= value <= most:
            raise ModelError(f"{self.key(name)} is {value}, outside {least} to {most}.")
        return value
