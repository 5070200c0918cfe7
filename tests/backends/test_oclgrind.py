"""The kernels under Oclgrind, whose findings go to a log and leave the exit status alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import missing

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")

OPTIMIZED = {"OCLGRIND_MAX_WGSIZE": "32"}
# Its check for uninitialized values knows neither `freeze`, nor the hints that inlining leaves.
UNOPTIMIZED = {
    "OCLGRIND_MAX_WGSIZE": "16",
    "OCLGRIND_UNINITIALIZED": "1",
    "OCLGRIND_BUILD_OPTIONS": "-O0 -Dalways_inline=noinline",
}
ON_PURPOSE = ["data race", "Invalid write"]


@pytest.mark.parametrize(
    ("settings", "cases", "faults"),
    [
        (OPTIMIZED, "Q2_0 window rotation experts", ON_PURPOSE),
        (UNOPTIMIZED, "q8_0 recurrence", [*ON_PURPOSE, "Uninitialized value"]),
    ],
    ids=["optimized", "unoptimized"],
)
def test_oclgrind_finds_only_the_faults_made_on_purpose(tmp_path, settings, cases, faults):
    if not DRIVER.exists():
        missing("Install oclgrind to check the OpenCL kernels for races and bad addresses.")
    log = tmp_path / "log"
    environment = {
        "OCL_ICD_VENDORS": str(DRIVER),
        "OCLGRIND_LOG": str(log),
        "OCLGRIND_CHECK_API": "1",
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_NUM_THREADS": "1",
        "PYOPENCL_NO_CACHE": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    cases = os.environ.get("OCLGRIND_CASES", cases).split()
    command = [sys.executable, "-m", "tests.backends.oclgrind_cases", tmp_path, *cases]
    done = subprocess.run(command, env=os.environ | environment | settings, capture_output=True, text=True)
    findings = [text for text in re.split(r"\n(?=\S)", log.read_text()) if text.strip()]
    assert not [text for text in findings if "Kernel: faulty" not in text]
    assert done.stdout.split() == ["Oclgrind"], done.stderr
    for fault in faults:
        assert any(fault in text for text in findings), fault
    # The API's errors go to stderr. pyopencl asks every device for NVIDIA's attributes.
    refused = [name for name in re.findall(r"Function: (\w+)", done.stderr) if name != "clGetDeviceInfo"]
    assert refused == ["clCreateKernel"]
