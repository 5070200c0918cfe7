from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from math import inf
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from nexamux.backends.opencl.device import OpenCLDevice
from nexamux.backends.opencl.discovery import find_devices
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from tests.backends.builds import quick_builds  # noqa: F401
from tests.model_files import write_tensors, write_tiny_model


@pytest.fixture
def open_device():
    """The first OpenCL device, with any of what was found of it overridden."""
    with ExitStack() as stack:

        def opened(budget_bytes, **found):
            return stack.enter_context(
                closing(OpenCLDevice(replace(find_devices()[0], **found), budget_bytes))
            )

        yield opened


@pytest.fixture
def tiny(tmp_path):
    def write(name="tiny", **options):
        file = ModelFile(write_tiny_model(tmp_path / f"{name}.gguf", **options))
        return load_model(file).program, file

    return write


@pytest.fixture
def buffers(monkeypatch):
    """Watches the driver's allocations, and refuses those that would take it past `limit`."""
    watch = SimpleNamespace(alive=0, peak=0, largest=0, limit=inf)
    make = cl.Buffer

    class Buffer(make):
        def __init__(self, context, flags, size):
            make.__init__(self, context, flags, 0 if watch.alive + size > watch.limit else size)
            watch.alive += size
            watch.peak, watch.largest = max(watch.peak, watch.alive), max(watch.largest, size)

        def release(self):
            watch.alive -= self.size
            make.release(self)

    monkeypatch.setattr(cl, "Buffer", Buffer)
    return watch


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def write(tmp_path):
    """Tensors by name → an open file of them."""
    numbers = count()
    return lambda **tensors: ModelFile(write_tensors(tmp_path / f"{next(numbers)}.gguf", tensors))
