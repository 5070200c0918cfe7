"""`nexamux gpu-report`, on a device with little memory."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from nexamux.cli.gpu import sections
from nexamux.cli.gpu.figures import Failure, row
from nexamux.cli.gpu.models import choose_subjects
from nexamux.cli.gpu.sections import H100_TARGETS, Job
from nexamux.cli.gpu.worker import run_sections
from nexamux.cli.gpu_report import gpu_report
from nexamux.errors import NexaMuxError
from nexamux.sizes import MIB


@pytest.mark.opencl
def test_every_row_is_measured_and_nothing_is_left_behind(tmp_path):
    command = [
        Path(sys.executable).with_name("nexamux"),
        "gpu-report",
        "--tiny",
        "--json",
        "--folder",
        tmp_path,
    ]
    done = subprocess.run(
        command, env=os.environ | {"POCL_MEMORY_LIMIT": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    figures = {figure["name"]: figure for figure in report["figures"]}
    for name in (*H100_TARGETS, "bound_8B", "bound_1.7B", "decode_Bonsai-2-2B", "prefill_Bonsai-2-2B"):
        assert figures[name]["value"] > 0 and figures[name]["target"] is None
        assert f"| {figures[name]['label']}" in done.stderr
    for name in (
        "agreement_8B",
        "streamed_8B",
        "agreement_Bonsai-2-2B",
        "streamed_Bonsai-2-2B",
        "agreement_Gemma_4",
    ):
        assert figures[name]["met"]
    assert "pinned tier" in figures["streamed_8B"]["note"]
    launches = sum(kernel["launches"] for kernel in report["kernels"] if kernel["step"] == "8B decode")
    assert f" {launches} launches a token" in figures["decode_8B"]["note"]
    assert not list(tmp_path.iterdir())


class Crashing:
    """A model whose use ends the process, as a driver may."""

    def written(self):
        os._exit(139)


@pytest.mark.opencl
def test_a_crash_costs_only_its_own_section(tmp_path):
    job = Job(0, 32 * MIB, {"8B": Crashing()}, tiny=True)
    crash, *others = run_sections(job, ["paging", "limits"], 60)
    assert crash == Failure("paging", "Its process ended with status 139.")
    assert [figure.name for figure in others] == ["copy", "pinned_copy", "launch"]
    assert list(run_sections(job, ["limits"], 0)) == [Failure("limits", "It had no result after 0 s.")]


def test_the_check_against_the_cpu_can_fail(tmp_path):
    subject = choose_subjects(tmp_path, 0, tiny=True)["8B"]
    logits = sections._cpu_logits(subject)
    other = replace(subject, shape=replace(subject.shape, rope_base=1e4), path=tmp_path / "other.gguf")
    assert sections._divergence(logits, sections._cpu_logits(other)) > sections.AGREEMENT.value


@pytest.mark.parametrize(
    ("name", "budget_mib", "verdict"),
    [("NVIDIA H100 PCIe", 8192, ">= 430: MISSED"), ("NVIDIA H100 PCIe", 1700, ""), ("GTX 1060", 8192, "")],
)
def test_targets_hold_only_for_whole_models_on_an_h100(tmp_path, monkeypatch, name, budget_mib, verdict):
    monkeypatch.setattr(sections, "find_devices", lambda: [SimpleNamespace(name=name)])
    monkeypatch.setattr("nexamux.backends.linux.available_memory", lambda: 1 << 40)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1 << 40))
    subjects = choose_subjects(tmp_path, budget_mib * MIB, tiny=False)
    large = subjects["8B"]
    assert subjects["1.7B"].whole and large.label == (
        "8B shape" if budget_mib > 2000 else "8B shape, 22 of 36 layers"
    )
    figure = Job(0, 0, subjects, False).figure(large, "decode_8B", "Decode", 429, "tokens/s", "")
    assert row(figure).split("|")[3].strip() == verdict


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "opencl:99"}, "no device 'opencl:99'. This machine has opencl:0"),
        ({"only": ["x"]}, "only limits"),
    ],
)
def test_a_wrong_name_is_answered_with_the_right_ones(options, message):
    with pytest.raises(NexaMuxError, match=message):
        gpu_report(**options)
