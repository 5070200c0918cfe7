"""`bench` and `perplexity`, which need no daemon."""

import json

import numpy as np
import pytest

from nexamux.text.tokenizer import load_tokenizer
from nexamux.weights.file import ModelFile
from tests import reference
from tests.daemon import run_command
from tests.model_files import write_tiny_model

CPU = ("--backend", "cpu", "--threads", 1)
TEXT = "Every model is always mapped and always callable; a fixed budget holds what is worth holding."


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "tiny.gguf")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def test_perplexity_agrees_with_the_reference(model, text):
    result = run_command("nexamux", "perplexity", model, text, "--context", 32, "--stride", 8, *CPU)
    _, value, _, _, _, count, _ = result.stdout.split()
    tokens, losses = load_tokenizer(ModelFile(model)).encode(TEXT), []
    for start in range(0, len(tokens) - 31, 8):
        window = tokens[start : start + 32]
        logits = reference.logits(model, window)
        losses += [np.logaddexp.reduce(logits[i - 1]) - logits[i - 1, window[i]] for i in range(24, 32)]
    assert int(count) == len(losses)
    assert float(value) == pytest.approx(np.exp(np.mean(losses)), rel=0.01)


def test_perplexity_needs_a_window_of_text(model, text):
    result = run_command("nexamux", "perplexity", model, text, *CPU)
    assert result.returncode == 1 and "fewer than the --context of 512" in result.stderr


def test_bench_reports_its_figures_as_json(model):
    arguments = ("--prompt-tokens", 16, "--tokens", 4, "--rounds", 1, "--json")
    report = json.loads(run_command("nexamux", "bench", model, *arguments, *CPU).stdout)
    assert (report["model"], report["prompt_tokens"]) == ("tiny", 16)
    bytes_a_token = report["decode_bytes_per_second"] / report["decode_tokens_per_second"]
    assert bytes_a_token == pytest.approx(model.stat().st_size, rel=0.25)


def test_bench_says_why_a_file_cannot_run(text):
    result = run_command("nexamux", "bench", text, *CPU)
    assert result.returncode == 1 and "not a GGUF file" in result.stderr
