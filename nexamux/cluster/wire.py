"""What passes between the daemon and a node. A step's messages are pickled tuples, which cost least."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.cpu.kernels import best_isa, ffi, kernels_for, lib
from nexamux.backends.device import Run
from nexamux.backends.probe import Speed
from nexamux.cluster.settings import NodeSettings
from nexamux.errors import ModelError

MOST_DEVICES = 17  # of one node

Floats = NDArray[np.float32]
Call = tuple[Any, ...]  # a runner's number or 0 for the device, a method's name, and its arguments
# Width, then for each row either all its bytes or (indices, values).
Rows = tuple[int, bytes | list[bytes | tuple[bytes, bytes]]]


class Welcome(NamedTuple):
    """The daemon's first message."""

    settings: NodeSettings  # that hold where the node has none of its own
    first_serial: int  # of each device's messages
    measure: bool


class DeviceFacts(NamedTuple):
    name: str
    backend: str
    budget_bytes: int
    host_budget_bytes: int
    notice: str | None
    isa: str
    speed: Speed | None


class NodeFacts(NamedTuple):
    devices: list[DeviceFacts]
    cache_bytes: int
    cache_budget_bytes: int
    notice: str | None


class Pulse(NamedTuple):
    stuck_seconds: float  # of the call that has run longest
    lacking: list[tuple[int, int, bool]]  # device, runner that needs weights again, and whether a step waits
    cache_bytes: int


def pack_rows(values: Floats, runs: Sequence[Run] = ()) -> Rows:
    """Given the `runs` that they are the logits of, keeps only those that sampling can choose."""
    if not any(run.candidates or run.chooser for run in runs):
        return values.shape[1], values.tobytes()
    outputs = [(run, run.position + run.count - back) for run in runs for back in range(run.outputs)[::-1]]
    return values.shape[1], [_pack_row(row, *output) for row, output in zip(values, outputs, strict=True)]


def unpack_rows(rows: Rows) -> Floats:
    width, packed = rows
    if isinstance(packed, bytes):
        return np.frombuffer(bytearray(packed), np.float32).reshape(-1, width)
    values = np.full((len(packed), width), -np.inf, np.float32)
    for row, one in zip(values, packed, strict=True):
        if isinstance(one, bytes):
            row[:] = np.frombuffer(one, np.float32)
        else:
            row[np.frombuffer(one[0], np.int32)] = np.frombuffer(one[1], np.float32)
    return values


def _pack_row(row: Floats, run: Run, position: int) -> bytes | tuple[bytes, bytes]:
    """Keeps whatever ties with the last candidate, and any NaN, so that sampling can't tell."""
    count = run.candidates
    if run.chooser:
        try:
            kept = np.array([run.chooser(row, position)], np.int32)
        except ModelError:  # the daemon will meet it too, if it uses this row
            return row.tobytes()
    elif not 0 < count < len(row) // 2:
        return row.tobytes()
    elif count == 1:  # greedy, which takes the first of equals
        kept = np.array([row.argmax()], np.int32)
    else:
        top = np.zeros(count, np.int32)
        logits, out = ffi.from_buffer("float[]", row), ffi.from_buffer("int32_t[]", top)
        lib.nx_top(kernels_for(best_isa()), logits, len(row), count, out)
        kept = np.flatnonzero(~(row < row[top].min())).astype(np.int32)
    return kept.tobytes(), row[kept].tobytes()
