"""The architectures with windows, state or experts, against the float64 pass and through the engine."""

import re
from functools import cache

import numpy as np
import pytest

from nexamux.backends.cpu.embedding import Embedding
from nexamux.backends.program import Store
from nexamux.backends.select import open_device
from nexamux.cli.inspect import inspect
from nexamux.engine.engine import Engine
from nexamux.engine.options import ModelOptions
from nexamux.engine.request import Sampling, Token
from nexamux.memory.fit import smallest_budget
from nexamux.models import load_model
from nexamux.sizes import parse_budget
from nexamux.weights.file import ModelFile
from tests import reference
from tests.backends.programs import Part, loaded
from tests.conftest import DEVICE_BUDGET
from tests.daemon import wait_until
from tests.model_files import FAMILIES, write_tiny_model
from tests.models.passes import TOKENS, gap, stepped_logits
from tests.running import Reply


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """A family's file in F32, and its reference logits."""
    folder = tmp_path_factory.mktemp("exact")

    @cache
    def make(family):
        path = write_tiny_model(folder / f"{family}.gguf", family, "F32")
        return path, reference.logits(path, TOKENS)

    return make


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return cache(lambda family: write_tiny_model(folder / f"{family}.gguf", family, "Q2_0", rotated=True))


def program_of(path, family, **changes):
    return load_model(ModelFile(write_tiny_model(path / "m.gguf", family, **changes))).program


@pytest.mark.parametrize("family", FAMILIES)
def test_float_weights_give_the_reference_logits(either, exact, family):
    path, expected = exact(family)
    # Only the float16 KV is inexact.
    assert gap(expected, stepped_logits(either, path, chunk=45), FAMILIES[family].experts) < 2e-3


@pytest.mark.parametrize("family", ["qwen35moe", "lfm2", "gemma4", "mistral3"])
def test_logits_never_depend_on_the_chunk(either, packed, family):
    chunks = (1, 7, 64) if either.backend == "cpu" else (19, 64)
    first, *others = (stepped_logits(either, packed(family), chunk=chunk) for chunk in chunks)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        *(("cpu", family) for family in ("qwen35moe", "lfm2", "gemma4", "gemma4-moe", "phi3")),
        pytest.param("opencl", "qwen35moe", marks=pytest.mark.opencl),
    ],
)
def test_the_engine_says_the_same_in_the_smallest_budget(packed, backend, family):
    def reply(budget):
        with Engine(device := open_device(backend, budget, 1), [packed(family)]) as engine:
            engine.catalog.refresh()
            reply = Reply(
                engine,
                family,
                TOKENS[:80],
                sampling=Sampling(seed=1),
                max_tokens=12,
                ignore_eos=True,
                top_logprobs=0,
            )
            assert len(reply.tokens()) == 12
            said = [(event.id, event.score.logprob) for event in reply.seen if isinstance(event, Token)]
            return said, smallest_budget(device, engine.catalog.models[0].program, 92)

    roomy, smallest = reply(DEVICE_BUDGET)
    assert reply(smallest)[0] == roomy


def test_a_ttl_unloads_experts_too_and_the_reply_is_the_same_afterwards(packed):
    with Engine(open_device("cpu", 64 << 20, 1), [packed("qwen35moe")]) as engine:
        engine.catalog.refresh()
        engine.configure({engine.catalog.models[0]: ModelOptions(ttl=0.01)})
        replies = []
        for _ in range(2):
            reply = Reply(engine, "qwen35moe", TOKENS[:3], sampling=Sampling(seed=1), max_tokens=2)
            replies.append(reply.tokens())
            wait_until(lambda: engine.status().devices[0].used_bytes == 0)
        assert replies[0] == replies[1] and not engine.catalog.models[0].parts[0].resident


def test_the_top_candidates_are_capped_too(either, exact):
    path, expected = exact("gemma3")
    network = load_model(file := ModelFile(path))
    with loaded(either, network.program, file) as model:
        hidden = Embedding(file, network.embedding).rows(TOKENS[:5])
        [found] = model.step(Part(0, hidden, outputs=1, candidates=3))
    assert np.allclose(np.sort(found)[-3:], np.sort(expected[4])[-3:], atol=0.01)


def test_layers_that_draft_later_tokens_are_skipped(cpu, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen35", "F16", layers=3, draft_layers=1)
    assert load_model(ModelFile(path)).program.layers == 2
    assert gap(reference.logits(path, TOKENS[:20]), stepped_logits(cpu, path, TOKENS[:20])) < 2e-3


def test_a_file_may_list_its_recurrent_layers(tmp_path):
    keys = {"qwen35.attention.recurrent_layers": [True, False, True], "qwen35.full_attention_interval": None}
    program = program_of(tmp_path, "qwen35", metadata=keys)
    assert [parts[Store.STATE] > 0 for parts in program.layer_bytes] == [True, False, True]


def test_gemma_3_27b_scales_its_scores_by_its_width(tmp_path):
    sizes = {"type": "Q8_0", "hidden": 96, "ffn": 32, "heads": 2, "kv_heads": 1, "head_size": 16}
    for layers, keys, scale in ((62, {}, 48**-0.5), (6, {}, 0.25), (6, {"gemma3.attention.scale": 0.5}, 0.5)):
        program = program_of(tmp_path, "gemma3", layers=layers, metadata=keys, **sizes)
        assert {op.score_scale for op in program.ops if hasattr(op, "cache")} == {scale}


def test_layers_that_share_kv_need_no_keys_stay_with_its_writer_and_run_only_for_outputs(tmp_path):
    absent = {f"blk.{layer}.attn_{name}.weight": None for layer in (4, 5) for name in ("k", "v", "k_norm")}
    program = program_of(tmp_path, "gemma4", tensors=absent)
    assert [any(parts) for parts in program.layer_bytes] == [True] * 4 + [False] * 2
    assert program.cuts == (0, 1, 2, 6)
    assert all(buffer.per_output for unit in program.units[4:] for op in unit.ops for buffer in op.buffers())


@pytest.mark.parametrize(("window", "kept"), [(511, 511), (512, 0), (262144, 0)])
def test_a_window_that_holds_the_whole_context_is_none(tmp_path, window, kept):
    assert program_of(tmp_path, "phi3", window=window).window == kept


@pytest.mark.parametrize(("context", "largest_divisor"), [(512, 8), (64, 2)])
def test_the_files_context_chooses_longropes_factors(tmp_path, context, largest_divisor):
    [rope] = program_of(tmp_path, "phi3", metadata={"phi3.context_length": context}).first_pairs
    assert rope.frequencies[-1] == pytest.approx(1e4 ** (-46 / 48) / largest_divisor)


def test_inspect_counts_experts_windows_and_state(packed, capsys):
    for family in ("qwen35moe", "phi3"):
        inspect(str(packed(family)), backend="cpu")
    hybrid, windowed = capsys.readouterr().out.split("Name ")[1:]
    assert "3 layers, 3 of 8 experts, Hadamard-rotated" in hybrid
    # Two layers, of 8 heads of 64 x 64 floats and 3 earlier inputs of 768, in whole pages.
    assert "Recurrent state  276 KiB" in hybrid
    resident = parse_budget(re.search(r"With no paging +([\d.]+ \w+)", hybrid)[1])
    assert resident > packed("qwen35moe").stat().st_size
    assert "for the last 40 tokens" in windowed and "for 1,024 tokens" not in windowed
