"""The kernels' tests under ASan and UBSan, and the thread pool under TSan.

Only the best instruction set is built, since the loops are shared. NEXAMUX_ISA chooses another.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from native.build import FLAGS, make_builder
from nexamux.backends.cpu.kernels import INSTRUCTION_SETS, best_isa
from tests.conftest import missing

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "native"
KERNEL_TESTS = ("kernels", "attention", "elementwise", "recurrences", "experts")
# Inlining and unrolling for every tensor type would make the build take minutes.
QUICKLY = ["-O1", "-g1", "-finline-small-functions", "-Dalways_inline=unused", "-DUNROLLED=", "-Wno-psabi"]


def runtime(name):
    path = subprocess.check_output(["gcc", f"-print-file-name=lib{name}.so"], text=True).strip()
    if not Path(path).is_absolute():
        missing(f"GCC's sanitizers are missing: install lib{name}.")
    return path


def sanitized_environment(folder):
    """Builds the native code in `folder`. In this environment, `tests.native.sanitizing` loads it."""
    preload = f"{runtime('asan')} libstdc++.so.6"  # ASan hooks C++ exceptions only if that is loaded first
    make_builder(root=ROOT).emit_c_code(str(glue := folder / "glue.c"))
    others = set(INSTRUCTION_SETS) - {best_isa()}
    sources = [path for path in NATIVE.rglob("*.c") if path.stem not in others]
    flags = [*FLAGS, *QUICKLY, *(f"-D{isa}_kernels={best_isa()}_kernels" for isa in others)]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    flags += [f"-I{NATIVE}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["gcc", *flags, glue, *sources, "-lm", "-o", folder / "_native.so"], check=True)
    return os.environ | {
        "SANITIZED_NATIVE": str(folder / "_native.so"),
        "LD_PRELOAD": preload,
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=8:malloc_context_size=0",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def test_the_kernels_stay_in_bounds_and_defined(tmp_path):
    chosen = f"planted or ({best_isa()} and not 701 and not 259)"  # without the longest contexts
    options = ["-ptests.native.sanitizing", "-pno:cacheprovider", "-xv", "--capture=sys", "-k", chosen]
    files = ["tests/native/planted_faults.py", *(f"tests/backends/test_{name}.py" for name in KERNEL_TESTS)]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"--basetemp={tmp_path / 'files'}", *files],
        cwd=ROOT,
        env=sanitized_environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:5000]
    assert (
        "test_a_planted_fault_is_reported" in result.stdout
        and f"test_attention[{best_isa()}" in result.stdout
    )


@pytest.fixture(scope="module")
def pool_stress(tmp_path_factory):
    runtime("tsan")
    program = tmp_path_factory.mktemp("tsan") / "pool_stress"
    sources = [Path(__file__).with_name("pool_stress.c"), NATIVE / "linux.c"]
    flags = ["-O1", "-g", "-fsanitize=thread", f"-I{NATIVE}"]
    subprocess.run(["gcc", *flags, *sources, "-o", program], check=True)
    return program


@pytest.mark.parametrize("planted", [False, True], ids=["sound", "planted race"])
def test_the_pool_orders_its_items(pool_stress, planted):
    result = subprocess.run([pool_stress, *["race"] * planted], capture_output=True, text=True)
    assert (result.returncode != 0, "data race" in result.stderr) == (planted, planted), result.stderr
