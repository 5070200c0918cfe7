"""Real models through a real daemon."""

import psutil
import pytest

from nexamux.sizes import MIB
from nexamux.text.tokenizer import load_tokenizer
from nexamux.weights.file import ModelFile
from tests import reference
from tests.daemon import running_daemon
from tests.model_files import OLD_Q2, lift, smol
from tests.running import model_logits

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
INTERPRETER_BYTES = 250 * MIB


def ask(daemon, path, **options):
    reply = daemon.client().chat.completions.create(model=path.stem, messages=QUESTION, **options)
    return reply.choices[0].message.content


def peak_resident_bytes(daemon):
    with open(f"/proc/{daemon.pid}/status") as status:  # noqa: PTH123
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    return peak + sum(
        child.memory_info().rss for child in psutil.Process(daemon.pid).children(recursive=True)
    )


def test_three_models_take_turns_in_a_budget_that_holds_one():
    paths = [lift("TQ2_0"), lift(OLD_Q2), smol()]
    models = [argument for path in paths for argument in ("--models", path)]
    with running_daemon(*models, "--budget", "700MiB", "--backend", "cpu") as daemon:
        for path in paths * 2:
            assert "Paris" in ask(daemon, path, temperature=0, max_tokens=12)
        device = daemon.status().devices[0]
        assert device.peak_bytes <= 700 * MIB < device.paged_in_bytes
        assert peak_resident_bytes(daemon) < 700 * MIB + INTERPRETER_BYTES


@pytest.mark.opencl
def test_a_real_reply_on_opencl():
    with running_daemon("--models", smol(), "--budget", "100MiB", "--backend", "opencl") as daemon:
        assert "Paris" in ask(daemon, smol(), temperature=0, max_tokens=8)
        assert daemon.status().devices[0].backend == "opencl"


@pytest.mark.parametrize("model", [smol, lift])
def test_a_tenth_of_the_model_gives_the_same_text_and_bounds_the_resident_set(model):
    path = model()
    tenth = path.stat().st_size // 10
    texts = []
    for budget in (1024 * MIB, tenth):
        with running_daemon("--models", path, "--budget", f"{budget}B", "--backend", "cpu") as daemon:
            texts.append(ask(daemon, path, temperature=1.2, seed=7, max_tokens=20))
            mapped = [m.rss for m in psutil.Process(daemon.pid).memory_maps() if m.path == str(path)]
            assert 0 < sum(mapped) <= daemon.status().models[0].resident_bytes
            assert peak_resident_bytes(daemon) < budget + INTERPRETER_BYTES
    assert texts[0] == texts[1]


def test_smol_is_close_to_exact_arithmetic():
    text = "A cache keeps what is likely to be needed again. When it is full, something has to go, and the "
    tokens = load_tokenizer(ModelFile(smol())).encode(text + "usual choice is whatever was used longest ago.")
    assert reference.mean_kl(reference.logits(smol(), tokens), model_logits(smol(), tokens)) < 0.01


def test_with_no_opencl_driver_the_daemon_runs_on_the_cpu_and_says_so(tmp_path):
    with running_daemon("--models", smol(), env={"OCL_ICD_VENDORS": str(tmp_path)}) as daemon:
        assert daemon.status().devices[0].backend == "cpu"
        assert "No OpenCL driver" in daemon.log
