"""Keeps PoCL's builds short."""

import pytest

from nexamux.backends.opencl.kernels import Kernels, is_gpu

OPTIMIZED_TYPES = {"TYPE_TQ2_0", "TYPE_Q2_0", "TYPE_Q8_0", "TYPE_F32", "KV_F16"}
UNOPTIMIZED = "-cl-opt-disable -Dalways_inline=noinline"


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    """PoCL takes far longer to optimize a program than to run a few tests on it. So it optimizes only the
    programs and sizes that many tests use."""
    build = Kernels._build

    def quickly(kernels, recipe, size):
        types = {name for name, _ in recipe.definitions if name.startswith(("TYPE_", "KV_"))}
        rare_size = size == 16 or (size > 64 and recipe.definitions)
        rare = rare_size or types - OPTIMIZED_TYPES or "experts" in recipe.files
        with monkeypatch.context() as patched:
            if rare and not is_gpu(kernels._queue.device):
                patched.setenv("PYOPENCL_BUILD_OPTIONS", UNOPTIMIZED)
            return build(kernels, recipe, size)

    monkeypatch.setattr(Kernels, "_build", quickly)
