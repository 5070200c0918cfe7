"""How every back end quantizes the input of a matrix.

The columns are cut into groups, and each group becomes int8 with a float32 scale:
scale = max|x| / 127 and q = rint(x * (127 / max|x|)). A kernel sums a group in integers. Neighbouring
columns share a scale best, so groups are consecutive wherever the packed bytes make that cheap.
F32, F16 and BF16 matrices take their input as it is.
"""

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.ops import Experts
from nexamux.weights.tensor import TensorType

SPAN = 256  # the grouping repeats after this many columns

# On the CPU these are decoded 32 consecutive columns to a vector.
_DECODED_BY_LANES = {"TQ1_0", "PTQ1_0", "TQ2_0", "I2_S", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
_GROUP_SIZES = {
    **dict.fromkeys(["TQ1_0", "PTQ1_0", "TQ2_0", "I2_S", "Q1_0", "Q2_0", "PQ2_0"], 64),
    **dict.fromkeys(["Q2_K", "Q3_K", "Q6_K"], 16),
}


def cpu_decodes_prompts(op: Experts) -> bool:
    """One of many experts gets too few of a step's tokens to pay for the prefill kernels' unpacking."""
    return op.count >= 8 * op.used


def group_columns(matrix_type: TensorType, cpu_decode: bool = False) -> NDArray[np.intp] | None:
    """The columns of each group in a span, as (groups, size); None if the input stays float."""
    if matrix_type.block_weights == 1:
        return None
    columns = np.arange(SPAN)
    if cpu_decode and matrix_type.name in _DECODED_BY_LANES:
        # The columns of a block that meet in one lane of a vector: small groups, and no extra work.
        lanes = columns.reshape(-1, matrix_type.block_weights // 32, 8, 4).swapaxes(1, 2)
        return lanes.reshape(-1, matrix_type.block_weights // 8)
    return columns.reshape(-1, _GROUP_SIZES.get(matrix_type.name, 32))
