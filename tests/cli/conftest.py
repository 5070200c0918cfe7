import os
from pathlib import Path

import numpy as np
import pytest

from tests.daemon import running_daemon
from tests.model_files import TINY, write_tiny_model


@pytest.fixture(scope="package")
def daemon(tmp_path_factory):
    """Runs on the example config, with a key, and with files whose names would upset a terminal."""
    folder = tmp_path_factory.mktemp("models")
    write_tiny_model(folder / "tiny.gguf")
    # With all logits equal, its greedy reply is token 0, a control character.
    write_tiny_model(folder / "unruly.gguf", tensors={"output.weight": np.zeros((TINY.vocab, TINY.hidden))})
    (folder / "[red]bro\x1b[2Jken\n.gguf").write_bytes(b"not a model")
    (folder / os.fsdecode(b"latin-\xe9.gguf")).write_bytes(b"not a model")
    config = Path(__file__).parents[2] / "examples/config.toml"
    arguments = ("--config", config, "--models", folder, "--backend", "cpu", "--threads", 1)
    with running_daemon(*arguments, api_key="s3cret") as daemon:
        yield daemon
        assert "Traceback" not in daemon.log


@pytest.fixture
def daemon_env(daemon):
    return {"NEXAMUX_URL": daemon.url, "NEXAMUX_API_KEY": daemon.api_key}
