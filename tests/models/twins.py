"""The plain model that a Hadamard-rotated one stands for, worked out with dense matrices."""

from contextlib import closing

import numpy as np

from nexamux.weights.file import ModelFile
from tests.model_files import dequantize


def unrotated_weights(path):
    """{name: F32 weights} of every tensor."""
    with closing(ModelFile(path)) as file:
        keys = {key.removeprefix("prism.hadamard."): key for key in file.metadata}
        names = file.strings(keys["weight_names"])
        names += file.strings(keys["inverse_weight_names"]) if "inverse_weight_names" in keys else []
        sylvester = np.ones((1, 1))
        while len(sylvester) < file.metadata[keys["block_size"]]:
            sylvester = np.kron([[1, 1], [1, -1]], sylvester) / np.sqrt(2)
        signs = {}
        if file.metadata[keys["sign_mode"]] == "explicit":
            widths = file.numbers(keys["sign_widths"])
            signs = dict(
                zip(widths, np.split(file.numbers(keys["sign_values"]), widths.cumsum()), strict=False)
            )

        plain = {}
        for name, tensor in file.tensors.items():
            weights = dequantize(
                tensor.type, file.read(tensor.offset, tensor.nbytes), tensor.rows, tensor.columns
            )
            if name in names:
                # W @ H @ (s * x) is (W @ H * s) @ x, and an embedding's row z stands for s * (H @ z).
                weights = (weights.reshape(-1, len(sylvester)) @ sylvester).reshape(weights.shape)
                weights *= signs.get(tensor.columns, 1)
            if name in names and "ssm_out" in name and file.metadata[keys["gdn_v_grouped"]]:
                key_heads, size = (
                    file.metadata[f"qwen35.ssm.{key}"] for key in ("group_count", "state_size")
                )
                weights = weights.reshape(tensor.rows, key_heads, -1, size).swapaxes(1, 2)
            plain[name] = weights.reshape(tensor.shape)
        return plain
