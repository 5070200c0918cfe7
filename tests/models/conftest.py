from contextlib import closing

import pytest

from nexamux.backends.select import open_device
from tests.backends.builds import quick_builds  # noqa: F401
from tests.conftest import DEVICE_BUDGET


@pytest.fixture(scope="module")
def cpu():
    with closing(open_device("cpu", DEVICE_BUDGET, 1)) as opened:
        yield opened


@pytest.fixture(scope="module", params=["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def either(request):
    """A device of each back end."""
    with closing(open_device(request.param, DEVICE_BUDGET, 1)) as opened:
        yield opened
