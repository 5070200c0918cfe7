"""The driver's errors, as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from nexamux.errors import DeviceError


@contextmanager
def device_errors(task: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"The OpenCL device failed to {task}: {error}") from error
