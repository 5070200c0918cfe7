import os
from contextlib import closing
from functools import cache

import pytest

from nexamux.backends import linux
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import INSTRUCTION_SETS, lib
from nexamux.backends.opencl.discovery import find_devices
from nexamux.backends.select import open_device
from tests.native.emulation import can_emulate, emulated_kernels

DEVICE_BUDGET = 256 << 20

opencl_devices = cache(find_devices)


def pytest_configure(config):
    config.addinivalue_line("markers", "opencl: needs an OpenCL driver")


def pytest_runtest_setup(item):
    if item.get_closest_marker("opencl") and not opencl_devices():
        missing("No OpenCL driver: install pocl-opencl-icd (Debian, Ubuntu) or pocl (Fedora, Arch).")


def missing(advice):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)


@pytest.fixture(scope="module", params=[*INSTRUCTION_SETS, pytest.param("opencl", marks=pytest.mark.opencl)])
def device(request, pytestconfig):
    """Each instruction set, and OpenCL."""
    if request.param == "opencl":
        opened = open_device("opencl", DEVICE_BUDGET, None)
    else:
        runs_here = INSTRUCTION_SETS.index(request.param) <= lib.nx_best_isa()
        if not runs_here and lib.nx_best_isa() == lib.NX_PORTABLE:
            pytest.skip(f"This processor has no {request.param}.")
        if not runs_here and not can_emulate():
            missing("This processor has no AVX-512: install libsimde-dev to test those kernels by emulation.")
        opened = CPUDevice(DEVICE_BUDGET, linux.physical_cores(), request.param)
        if not runs_here:
            opened.kernels = emulated_kernels(pytestconfig.cache.mkdir("emulation"))
    with closing(opened):
        yield opened


@pytest.fixture(params=["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def backend(request):
    return request.param
