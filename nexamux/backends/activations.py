"""How every back end quantizes the input of a matrix.

The columns are cut into groups, and each group becomes int8 with a float32 scale:
scale = max|x| / 127 and q = rint(x * (127 / max|x|)). A kernel sums a group in integers. Neighbouring
columns share a scale best, so groups are consecutive wherever the packed bytes make that cheap.
F32, F16 and BF16 matrices take their input as it is.
"""

import numpy as np
from numpy.typing import NDArray

from nexamux.weights.tensor import TensorType

SPAN = 256  # the grouping repeats after this many columns

# Which runs of 16 columns make up each group of TQ1_0.
_BASE_3_RUNS = [[0, 2, 4, 6], [1, 3, 5, 7], [10, 11, 12, 13], [8, 9, 14, 15]]


def group_columns(matrix_type: TensorType, cpu_decode: bool = False) -> NDArray[np.intp] | None:
    """The columns of each group in a span, as (groups, size); None if the input stays float."""
    columns = np.arange(SPAN)
    match matrix_type:
        case TensorType.F32 | TensorType.F16 | TensorType.BF16:
            return None
        case TensorType.TQ2_0 | TensorType.I2_S if cpu_decode:
            # The columns of a block that meet in one lane of a vector: smaller groups, and no extra work.
            lanes = columns.reshape(-1, matrix_type.block_weights // 32, 8, 4).swapaxes(1, 2)
            return lanes.reshape(-1, matrix_type.block_weights // 8)
        case TensorType.TQ1_0:
            return columns.reshape(-1, 16)[_BASE_3_RUNS].reshape(-1, 64)
        case TensorType.TQ2_0 | TensorType.I2_S | TensorType.Q2_0 | TensorType.PQ2_0 | TensorType.Q1_0:
            return columns.reshape(-1, 64)
        case TensorType.Q6_K:
            return columns.reshape(-1, 16)
        case _:
            return columns.reshape(-1, 32)
