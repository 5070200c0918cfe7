"""A file that can't be run correctly is refused by name, and no setting can crash a kernel."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from nexamux.backends.cpu.embedding import Embedding
from nexamux.errors import ModelError
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import TensorType
from tests.backends.programs import Part, loaded
from tests.model_files import FAMILIES, program_without_file, write_tiny_model

ODD_VALUES = (
    0,
    1,
    2,
    3,
    16,
    17,
    513,
    1 << 20,
    1 << 63,
    -1,
    True,
    1e-45,
    1.0000001,
    1e308,
    np.inf,
    np.nan,
    "x",
)


def zeros(kind, *shape):
    return kind, shape, bytes(kind.bytes_for(int(np.prod(shape))) + 32 * (kind is TensorType.I2_S))


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"logit_scale": 8.0}, "logit_scale"),
        ("llama", {"block_count": 0}, "block_count"),
        ("llama", {"attention.head_count_kv": 3}, "KV heads"),
        ("llama", {"attention.head_count_kv": [2, 2, 2]}, "3 entries for 2 layers"),
        ("llama", {"attention.head_count_kv": [2.0, 2.0]}, "should hold integers"),
        ("llama", {"feed_forward_length": 1024}, "ffn_gate"),
        ("llama", {"feed_forward_length": [512, -1]}, "is -1"),
        ("llama", {"rope.scaling.type": "longrope"}, "longrope"),
        ("llama", {"rope.scaling.type": "dynamic"}, "dynamic"),
        ("llama", {"rope.scaling.yarn_attn_factor": 1.0}, "yarn_attn_factor"),
        ("llama", {"rope.freq_base": float("nan")}, "freq_base"),
        ("llama", {"attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ("llama", {"attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ("phi3", {"rope.freq_base_swa": 1e4}, "freq_base_swa"),
        ("qwen35", {"ssm.v_head_reordered": False}, "v_head_reordered"),
        ("llama", {"attention.causal": False}, "causal"),
        ("llama", {"attention.temperature_scale": 0.1}, "temperature_scale"),
        ("llama", {"expert_count": 8}, "ffn_gate_inp.weight is missing"),
        ("qwen3moe", {"expert_count": 513}, "expert_count"),
        ("qwen3moe", {"expert_used_count": 9}, "expert_used_count"),
        ("qwen3moe", {"expert_gating_func": 2}, "expert_gating_func"),
        ("qwen3moe", {"expert_weights_norm": False}, "expert_weights_norm"),
        ("qwen3moe", {"expert_weights_scale": 2.5}, "expert_weights_scale"),
        ("qwen3moe", {"expert_group_count": 2}, "expert_group_count"),
        ("qwen35", {"nextn_predict_layers": 3}, "nextn_predict_layers"),
        ("qwen35", {"ssm.conv_kernel": 9}, "conv_kernel"),
        ("lfm2", {"shortconv.l_cache": 1}, "l_cache"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"attention.shared_kv_layers": 5}, "layer 1 shares KV"),
        ("gemma4", {"pooling_type": 3}, "pooling and an embedding for each layer"),
    ],
)
def test_settings(tmp_path, family, settings, named):
    metadata = {f"{family}.{name}": value for name, value in settings.items()}
    metadata["tokenizer.ggml.add_eos_token"] = False
    with pytest.raises(ModelError, match=named):
        load_model(ModelFile(write_tiny_model(tmp_path / "m.gguf", family, metadata=metadata)))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mamba", {}, "mamba"),
        ("llama", {"head_size": 72, "type": "F32"}, "head size"),
        ("llama", {"tensors": {"blk.0.attn_k.weight": None}}, "blk.0.attn_k.weight is missing"),
        ("llama", {"tensors": {"blk.0.attn_sinks.weight": np.ones(4)}}, "attn_sinks"),
        ("phi3", {"kv_heads": 0}, "no KV heads"),
        ("phi3", {"tensors": {"rope_factors_long.weight": np.zeros(24)}}, "not positive"),
        ("qwen35", {"state_size": 48}, "head size is 48"),
        ("qwen35", {"key_heads": 3}, "can't share 3 key heads"),
        ("lfm2", {"tensors": {"blk.0.shortconv.conv.weight": zeros(TensorType.F16, 256, 3)}}, "must be F32"),
        ("qwen3moe", {"type": "I2_S"}, "I2_S"),
        (
            "qwen3moe",
            {"tensors": {"blk.0.ffn_up_exps.weight": zeros(TensorType.Q8_0, 8, 256, 256)}},
            "in type",
        ),
        ("qwen3moe", {"tensors": {"blk.0.exp_probs_b.bias": np.ones(8)}}, "exp_probs_b"),
        ("gemma4", {"tensors": {"blk.0.layer_output_scale.weight": np.full(1, np.nan)}}, "not numbers"),
    ],
)
def test_shapes_and_tensors(tmp_path, family, changes, named):
    with pytest.raises(ModelError, match=named):
        load_model(ModelFile(write_tiny_model(tmp_path / "m.gguf", family, **changes)))


@pytest.mark.parametrize(
    ("family", "sizes", "named"),
    [
        ("mistral", {"heads": 1 << 20}, "attn_q is 67108864 wide"),
        ("qwen35", {"value_heads": 4000, "state_size": 256}, "1 GiB"),
    ],
)
def test_sizes_whose_products_are_too_large(family, sizes, named):
    with pytest.raises(ModelError, match=named):
        program_without_file(replace(FAMILIES[family], **sizes), TensorType.Q8_0)


def test_settings_that_change_nothing_are_no_reason_to_refuse(tmp_path):
    settings = {
        "tensor_data_layout": "Meta AI original pth",
        "use_parallel_residual": True,
        "expert_count": 0,
        "expert_used_count": 0,
        "expert_gating_func": 1,
        "expert_group_count": 1,
        "attention.clamp_kqv": 0.0,
        "attention.sliding_window": 0,
        "rope.scaling.finetuned": True,
        "logit_scale": 1.0,
        "attention.head_dim": 64,
        "rope.freq_base_swa": 1e4,
        "trained_on": ["a", "b"],
    }
    metadata = {f"llama.{name}": value for name, value in settings.items()}
    assert load_model(ModelFile(write_tiny_model(tmp_path / "m.gguf", metadata=metadata))).program.layers == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # an absurd RoPE overflows
@pytest.mark.parametrize("family", ["mistral3", "qwen35moe", "lfm2", "gemma4", "gemma4-moe"])
def test_any_value_of_any_setting_is_refused_or_runs(cpu, tmp_path, family):
    file = ModelFile(write_tiny_model(tmp_path / "m.gguf", family))
    sound, ran = file.metadata, 0
    changes = [{key: value} for key in sound if key.startswith(FAMILIES[family].arch) for value in ODD_VALUES]
    for change in np.random.default_rng(0).choice(changes, 80, replace=False):
        file.metadata = sound | change
        with suppress(ModelError):
            network = load_model(file)
            hidden = Embedding(file, network.embedding).rows([1, 2, 3])
            with loaded(cpu, network.program, file) as model:
                ran += model.step(Part(0, hidden)).shape == (3, 384)
    assert 5 < ran < 60
