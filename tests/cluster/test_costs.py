import pytest

from nexamux.backends.cpu.kernels import best_isa
from nexamux.cluster.costs import costs_on, covers
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import TensorType
from tests.model_files import write_tiny_model


@pytest.mark.parametrize("arch", ["llama", "qwen35moe"])
@pytest.mark.parametrize("type", [TensorType.F16, TensorType.Q8_0])
def test_a_daemon_on_an_older_processor_charges_a_node_enough(tmp_path, monkeypatch, arch, type):
    program = load_model(ModelFile(write_tiny_model(tmp_path / "m.gguf", arch, type))).program
    isa, budgets = best_isa(), [int(1.6**power) for power in range(22, 48)]
    true = [costs_on("cpu", isa, program, budget) for budget in budgets]
    monkeypatch.setenv("NEXAMUX_ISA", "portable")
    charged = [costs_on("cpu", isa, program, budget) for budget in budgets]
    assert all(map(covers, charged, true))
    assert charged[-1].step_tokens == true[-1].step_tokens and not covers(true[-1], true[0])
