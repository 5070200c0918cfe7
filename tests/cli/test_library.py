"""`convert`, `list`, `inspect`, `verify` and `rm`."""

import errno
import io
import json
import os
import re
import shutil
from hashlib import sha256
from unittest.mock import Mock

import numpy as np
import pytest

from nexamux.backends import linux
from nexamux.backends.cpu.device import CPURunner
from nexamux.backends.opencl.runner import OpenCLRunner
from nexamux.cli import defaults
from nexamux.cli.client import app
from nexamux.cli.local import Hardware, local_model
from nexamux.engine.request import Request
from nexamux.errors import NexaMuxError
from nexamux.weights.receipt import add_receipt
from tests.daemon import run_command
from tests.model_files import write_tiny_model
from tests.stores import add_to_ollama
from tests.weights.checkpoints import write_checkpoint
from tests.weights.splitting import split


@pytest.fixture
def models(tmp_path, monkeypatch):
    for variable in ("NEXAMUX_MODELS", "NEXAMUX_CONFIG"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(defaults, "SYSTEM_CONFIG", tmp_path / "system.toml")
    for variable in ("XDG_DATA_HOME", "XDG_CONFIG_HOME", "NEXAMUX_SERVICE_ROOT"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "nexamux/models").mkdir(parents=True)
    return tmp_path / "nexamux/models"


@pytest.fixture
def nexamux(models, capsys, monkeypatch):
    monkeypatch.setattr(linux, "available_memory", lambda: 160 << 20)  # PoCL takes much of a budget at once

    def run(*arguments, answer=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        app(list(map(str, arguments)), result_action="return_value", exit_on_error=False)
        return capsys.readouterr().out

    return run


@pytest.fixture
def converted(nexamux, tmp_path, models):
    assert nexamux("convert", write_checkpoint(tmp_path / "Tiny")) == f"{models / 'Tiny-Q8_0.gguf'}\n"
    return models / "Tiny-Q8_0.gguf"


def test_pull_prints_only_the_path_and_warns_of_a_model_that_cannot_run(nexamux, models, caplog, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    metadata = {"general.source.huggingface.repository": "owner/tiny", "tokenizer.ggml.pre": "new"}
    path = write_tiny_model(models / "tiny-Q8_0.gguf", metadata=metadata)
    assert nexamux("pull", "owner/tiny") == f"{path}\n" and "can't serve it" in caplog.text
    moved = path.rename(models.parent / path.name)
    assert nexamux("pull", "owner/tiny", "--models", models.parent) == f"{moved}\n"


def test_convert_never_overwrites(nexamux, converted, tmp_path, models):
    converted.write_text("mine")
    with pytest.raises(NexaMuxError, match="already exists"):
        nexamux("convert", tmp_path / "Tiny")
    nexamux("convert", tmp_path / "Tiny", "--type", "f16", "--name", "other")
    assert sorted(path.name for path in models.iterdir()) == [converted.name, "other-F16.gguf"]
    assert converted.read_text() == "mine"


def test_list_shows_models_and_reasons(nexamux, models):
    assert "No models in" in nexamux("list")
    whole = write_tiny_model(models / "a\x1b[2J.gguf")
    split(whole, models / "big.gguf", 7)
    add_to_ollama(models, "registry.ollama.ai/library/net/1b", whole.read_bytes())
    (models / "empty.gguf").touch()
    shown = nexamux("list")
    assert re.search(r"^big +llama +1\.28M +TQ2_0 +\d+(\.\d+)? KiB +512$", shown, re.MULTILINE), shown
    assert "empty.gguf: This is not a GGUF file" in shown and "\x1b" not in shown
    listed = json.loads(nexamux("list", "--json"))
    assert [model["name"] for model in listed["models"]] == [whole.stem, "big", "net:1b"]


def test_inspect_gives_the_budget_that_just_runs(nexamux, models, backend):
    path = write_tiny_model(models / "m.gguf")
    shown = nexamux("inspect", "m", "--backend", backend)
    assert shown == nexamux("inspect", path, "--backend", backend) and "llama, 2 layers" in shown
    size, unit = re.search(r"Smallest budget +([\d.]+) (\w+) for 32 tokens", shown).groups()
    with local_model(path, Hardware(backend=backend, budget=f"{size}{unit}")) as (engine, model):
        assert list(engine.complete(model, Request([1] * 30, max_tokens=2, ignore_eos=True)))
    with local_model(path, Hardware(backend=backend, budget=f"{float(size) * 0.9}{unit}")) as (_, model):
        assert model.context_length < 32


def test_a_file_that_cannot_run_gets_its_reason_in_one_line(models):
    (models / "m.gguf").write_text("<html>")
    result = run_command("nexamux", "inspect", models / "m.gguf", "--backend", "cpu")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "not a GGUF file" in result.stderr


@pytest.mark.opencl
def test_verify_passes_a_sound_machine(nexamux, models):
    write_tiny_model(models / "m.gguf")
    shown = nexamux("verify", "m", "--threads", 1)
    assert shown.count("every token and log-probability is the same") >= 2 and "from the CPU's" in shown
    assert "little better than chance" in shown and "FAILED" not in shown


@pytest.mark.opencl
def test_verify_catches_a_card_that_computes_wrongly(nexamux, models, monkeypatch, capsys):
    write_tiny_model(models / "m.gguf")
    finish = OpenCLRunner.finish
    monkeypatch.setattr(OpenCLRunner, "finish", lambda runner: np.roll(finish(runner), 1, axis=1))
    with pytest.raises(NexaMuxError, match="checks failed"):
        nexamux("verify", "m", "--threads", 1)
    assert re.search("FAILED.*from the CPU's", capsys.readouterr().out)


def test_verify_goes_past_a_models_window(nexamux, models, monkeypatch):
    write_tiny_model(models / "m.gguf", "mistral", window=300, layers=1)
    begin, reached = CPURunner.begin, []
    monkeypatch.setattr(
        CPURunner, "begin", lambda runner, step: (reached.append(step.positions.max()), begin(runner, step))
    )
    assert "is the same" in nexamux("verify", "m", "--backend", "cpu", "--threads", 1)
    assert 300 + 64 < max(reached) < 400


def test_verify_catches_paging_that_changes_answers_and_a_rotten_file(nexamux, models, monkeypatch, capsys):
    path = write_tiny_model(models / "m.gguf")
    add_receipt(path, f"maker/m@{sha256(path.read_bytes()).hexdigest()}")
    assert "SHA-256 is the one" in nexamux("verify", "m", "--backend", "cpu", "--threads", 1)
    add_receipt(path, f"maker/m@{'0' * 64}")
    finish, evict, evicted = CPURunner.finish, CPURunner.evict, []
    monkeypatch.setattr(CPURunner, "evict", lambda *where: (evicted.append(where), evict(*where)))
    monkeypatch.setattr(CPURunner, "finish", lambda runner: finish(runner) * (1.001 if evicted else 1))
    with pytest.raises(NexaMuxError, match="2 of the checks failed"):
        nexamux("verify", "m", "--backend", "cpu", "--threads", 1)
    assert "the replies change" in capsys.readouterr().out


def test_rm_asks_first(nexamux, converted):
    for answer in ("", "\n", "n\n"):
        with pytest.raises(NexaMuxError, match="Nothing was deleted"):
            nexamux("rm", "tiny-q8_0", answer=answer)
    renamed = converted.rename(converted.with_name("renamed.gguf"))
    assert "Deleted renamed" in nexamux("rm", "renamed", answer="Y\n") and not renamed.exists()


def test_rm_leaves_what_is_not_provably_ours(nexamux, converted, models):
    shutil.copy2(converted, models / "copy.gguf")  # with its extended attributes
    write_tiny_model(models / "unmarked.gguf", metadata={"general.source.huggingface.repository": "maker/m"})
    add_to_ollama(models, "registry.ollama.ai/library/net/1b", converted.read_bytes())
    converted.write_bytes(converted.read_bytes())
    before = sorted(models.rglob("*"))
    for name in ("copy", "unmarked", "net:1b", converted):
        with pytest.raises(NexaMuxError, match="left alone"):
            nexamux("rm", name, "--yes")
    assert sorted(models.rglob("*")) == before


def test_rm_works_without_extended_attributes_or_links(nexamux, models, tmp_path, monkeypatch):
    """As on exFAT."""
    for call in ("setxattr", "getxattr", "link"):
        monkeypatch.setattr(os, call, Mock(side_effect=OSError(errno.ENOTSUP, "Not supported")))
    for name in ("kept", "gone"):
        nexamux("convert", write_checkpoint(tmp_path / name))
    nexamux("rm", "gone-Q8_0", "--yes")
    assert not [path for path in models.iterdir() if "gone" in path.name]
    os.utime(models / "kept-Q8_0.gguf", (0, 0))
    with pytest.raises(NexaMuxError, match=f"left alone.*: rm {models}/kept"):
        nexamux("rm", "kept-Q8_0", "--yes")


def test_names_are_looked_up_in_the_daemons_folders(nexamux, tmp_path):
    write_tiny_model(tmp_path / "far.gguf")
    defaults.SYSTEM_CONFIG.write_text('models = "far.gguf"')
    assert nexamux("list").splitlines()[1].startswith("far ")


def test_rm_follows_no_link(nexamux, converted, models, tmp_path):
    (tmp_path / "disk").mkdir()
    far = converted.rename(tmp_path / "disk/far.gguf")
    (models / "near.gguf").symlink_to(far)
    (models / "disk").symlink_to(far.parent)
    for name in ("near", "far"):
        with pytest.raises(NexaMuxError, match="symbolic link"):
            nexamux("rm", name, "--yes")
    assert (models / "near.gguf").exists()
    nexamux("rm", "far", "--models", models / "disk", "-y")
    assert not far.exists()


def test_rm_takes_all_of_a_split_model_or_none(nexamux, models, tmp_path):
    parts = split(write_tiny_model(tmp_path / "whole.gguf"), models / "m.gguf", 7)
    parts[0].unlink()
    add_receipt(parts[1], "maker/m")
    with pytest.raises(NexaMuxError, match=parts[2].name):
        nexamux("rm", "m", "--yes")
    assert parts[1].exists()
    add_receipt(parts[2], "maker/m")
    nexamux("rm", "m", "--yes")
    assert not list(models.iterdir())
