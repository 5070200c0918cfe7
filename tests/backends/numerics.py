"""What the tests of ops against float64 share."""

import math

import numpy as np
import pytest

from nexamux.backends.ops import Activation

TOLERANCE = 1e-6  # of the largest result; about 8 float32 roundings
EPS = 0.01  # large enough that leaving it out shows

both_kernels = pytest.mark.parametrize("generated", [True, False], ids=["decode", "prefill"])


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def floats(values):
    """Float64 values that float32 holds exactly."""
    return np.asarray(values, np.float32).astype(np.float64)


def picker(columns, width):
    """An F32 matrix that copies some columns exactly: the way to fill a buffer other than the input."""
    return np.eye(width, dtype=np.float32)[columns]


def rms(x):
    return np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPS)


GATES = {
    None: np.ones_like,
    Activation.SILU: lambda gate: gate / (1 + np.exp(-gate)),
    Activation.RELU_SQUARED: lambda gate: np.maximum(gate, 0) ** 2,
    Activation.NORMAL_CDF: np.vectorize(lambda gate: math.erfc(-gate / math.sqrt(2)) / 2),
    Activation.GELU_TANH: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    Activation.IDENTITY: lambda gate: gate,
}


def rotated(x, rotation):
    """H is a Kronecker product, so two small matrices stand in for one of up to 4,096 squared."""
    low = min(rotation.block, 64)
    blocks = (x * rotation.signs).reshape(-1, rotation.block // low, low)
    return (_hadamard(rotation.block // low) @ blocks @ _hadamard(low)).reshape(x.shape)


def _hadamard(size):
    return (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) / math.sqrt(size)
