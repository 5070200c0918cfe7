import shutil
import socket
import time
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from huggingface_hub import close_session, constants

from nexamux.errors import NexaMuxError
from nexamux.weights import download
from nexamux.weights.file import ModelFile
from nexamux.weights.pull import pull
from nexamux.weights.receipt import source_of
from nexamux.weights.tensor import TensorType
from tests.model_files import write_tiny_model
from tests.weights.checkpoints import write_checkpoint, write_sentence_files
from tests.weights.mock_hub import TOKEN, MockHub
from tests.weights.splitting import split
from tests.weights.test_families import LFM2, LFM2_SETTINGS, checkpoint


def resolve_only_loopback(host, *arguments, resolve=socket.getaddrinfo):
    assert host == "127.0.0.1", f"a request missed the mock hub and was bound for {host}"
    return resolve(host, *arguments)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path / "hub") as hub:
        # The library works these out from HF_ENDPOINT when it is imported.
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
        close_session()  # drops connections that other tests made to the real hub
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
        yield hub


@pytest.fixture
def bonsai(hub):
    repository = hub.repository("maker/Bonsai-gguf")
    for kind in ("Q2_0", "PQ2_0"):
        write_tiny_model(repository / f"Bonsai-{kind}.gguf", type=kind)
    return repository


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


def test_a_gguf_is_fetched_once_and_as_it_is(hub, bonsai, models):
    path = pull("maker/Bonsai-gguf:q2_0", models)
    assert list(models.iterdir()) == [path] == [models / "Bonsai-Q2_0.gguf"]
    assert path.read_bytes() == (bonsai / path.name).read_bytes()
    for typed in (
        "maker/Bonsai-gguf",
        "hf.co/maker/Bonsai-gguf:Q2_0",
        "https://huggingface.co/maker/Bonsai-gguf/",
    ):
        assert pull(typed, models) == path
    assert hub.downloads == [path.name]


def test_the_file_is_named_after_the_repository(hub, models):
    write_tiny_model(hub.repository("maker/Net-2B-GGUF") / "ggml-model-i2_s.gguf", type="I2_S")
    pull("maker/Net-2B-GGUF", models)
    assert [path.name for path in models.iterdir()] == ["Net-2B-I2_S.gguf"]


@pytest.mark.parametrize(("suffix", "kind"), [("", TensorType.Q8_0), (":q4_0", TensorType.Q4_0)])
def test_safetensors_are_converted_and_a_rerun_needs_no_hub(hub, models, suffix, kind):
    write_checkpoint(hub.root / "maker/Tiny", shards=2)
    path = pull(f"maker/Tiny{suffix}", models)
    assert list(models.iterdir()) == [path] == [models / f"Tiny-{kind.name}.gguf"]
    assert ModelFile(path).tensors["token_embd.weight"].type is kind
    hub.root /= "nothing"
    assert pull(f"maker/Tiny{suffix}", models) == path


def test_an_embedding_model_comes_with_its_pooling_and_by_default_in_f16(hub, models):
    source = write_checkpoint(hub.root / "maker/Tiny")
    write_sentence_files(source, {"1_Pooling/config.json": {"pooling_mode_lasttoken": True}})
    assert pull("maker/Tiny:Q8_0", models).name == "Tiny-Q8_0.gguf"
    path = pull("maker/Tiny", models)
    assert path.name == "Tiny-F16.gguf" and ModelFile(path).metadata["llama.pooling_type"] == 3
    hub.root /= "nothing"
    assert pull("maker/Tiny", models) == path


def test_another_owners_model_of_the_same_name_is_kept(hub, models):
    for owner in ("first", "second"):
        write_checkpoint(hub.root / owner / "Tiny")
    file = ModelFile(pull("first/Tiny", models))
    with pytest.raises(NexaMuxError, match="already exists"):
        pull("second/Tiny", models)
    assert not file.replaced()


@pytest.mark.parametrize("during_download", [False, True])
def test_a_users_file_is_kept(hub, bonsai, models, during_download):
    models.mkdir()
    mine = models / "Bonsai-Q2_0.gguf"
    hub.on_download = lambda: mine.write_text("mine")
    if not during_download:
        mine.write_text("mine")
    with pytest.raises(NexaMuxError, match="already exists"):
        pull("maker/Bonsai-gguf", models)
    assert [path.read_text() for path in models.iterdir()] == ["mine"]
    assert bool(hub.downloads) == during_download


def test_a_file_of_the_same_size_is_not_taken_for_the_model(bonsai, models):
    models.mkdir()
    mine = write_tiny_model(models / "Bonsai-Q2_0.gguf", type="Q2_0", seed=1)
    with pytest.raises(NexaMuxError, match="already exists"):
        pull("maker/Bonsai-gguf", models)
    shutil.copy(bonsai / mine.name, mine)
    assert pull("maker/Bonsai-gguf", models) == mine and not source_of(mine)


def test_a_file_system_needs_no_links_or_extended_attributes(bonsai, models, monkeypatch):
    """As exFAT has none."""
    for call in ("link", "symlink", "setxattr", "getxattr"):
        monkeypatch.setattr(f"os.{call}", Mock(side_effect=PermissionError(1, "Operation not permitted")))
    assert source_of(pull("maker/Bonsai-gguf", models)).startswith("maker/Bonsai-gguf@")


def test_a_split_gguf_comes_with_all_its_parts(hub, tmp_path, models):
    (hub.repository("maker/Big-GGUF") / "Q8_0").mkdir()
    whole = write_tiny_model(tmp_path / "whole.gguf", type="Q8_0")
    parts = split(whole, hub.root / "maker/Big-GGUF/Q8_0/big-q8_0.gguf", 7)
    path = pull("maker/Big-GGUF", models)
    pulled = sorted(models.iterdir())
    assert path == pulled[0] == models / "Big-Q8_0-00001-of-00003.gguf"
    assert [part.read_bytes() for part in pulled] == [part.read_bytes() for part in parts]
    pulled[1].unlink()
    assert pull("maker/Big-GGUF", models) == path and len(hub.downloads) == 4
    assert sorted(models.iterdir()) == pulled and all(map(source_of, pulled))
    parts[2].unlink()
    with pytest.raises(NexaMuxError, match=f"lacks 'Q8_0/{parts[2].name}'"):
        pull("maker/Big-GGUF", tmp_path / "elsewhere")


@pytest.mark.parametrize("heeds_ranges", [True, False])
@pytest.mark.parametrize("repo", ["maker/Bonsai-gguf", "maker/Tiny"])
def test_a_later_pull_resumes(hub, bonsai, tmp_path, models, repo, heeds_ranges):
    write_checkpoint(hub.root / "maker/Tiny")
    lengths = iter([20_000])
    hub.mangle = lambda body: body[: next(lengths, 0)]
    with pytest.raises(NexaMuxError, match="Pull again to resume"):
        pull(repo, models)
    assert not list(models.rglob("*.gguf"))
    hub.mangle, hub.heeds_ranges, shown = lambda body: body, heeds_ranges, []
    hub.requests.clear()
    path = pull(repo, models, lambda _: nullcontext(lambda *amounts: shown.append(amounts)))
    assert [request["Range"].partition("-")[0] for request in hub.requests] == ["bytes=20000"]
    assert list(models.iterdir()) == [path] and shown[-1][0] > 0.99 * shown[-1][1]
    assert path.read_bytes() == pull(repo, tmp_path / "again").read_bytes()


def test_a_flaky_connection_is_outlasted(hub, bonsai, models):
    hub.mangle = lambda body: body[:30_000]
    assert pull("maker/Bonsai-gguf", models).read_bytes() == (bonsai / "Bonsai-Q2_0.gguf").read_bytes()


def test_a_damaged_download_is_not_kept(hub, bonsai, models):
    hub.mangle = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    with pytest.raises(NexaMuxError, match="arrived damaged"):
        pull("maker/Bonsai-gguf", models)
    assert not list(models.iterdir())


def test_two_pulls_never_write_one_file(hub, bonsai, models):
    refusals = []

    def pull_too():
        with pytest.raises(NexaMuxError) as caught:
            pull("maker/Bonsai-gguf", models)
        refusals.append(str(caught.value))

    hub.on_download = pull_too
    assert pull("maker/Bonsai-gguf", models).exists() and "Another command" in refusals[0]


@pytest.mark.parametrize(("repo", "free"), [("maker/Bonsai-gguf", 300_000), ("maker/Tiny", 120_000)])
def test_disk_space_is_checked_first(hub, bonsai, models, monkeypatch, repo, free):
    """The checkpoint would fit, but not together with its conversion."""
    assert (write_checkpoint(hub.root / "maker/Tiny") / "model.safetensors").stat().st_size < free
    usage = shutil.disk_usage(hub.root)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(NexaMuxError, match=r"needs .* of disk space, but .* is free"):
        pull(repo, models)
    assert not list(models.iterdir()) and all(name.endswith(".json") for name in hub.downloads)


def test_hf_token_opens_a_gated_repository_and_goes_nowhere_else(hub, tmp_path, models, monkeypatch):
    model = write_tiny_model(hub.repository("maker/gated-gguf") / "m-TQ2_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(NexaMuxError, match="accept its terms"):
        pull("maker/gated-gguf", models)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with MockHub(tmp_path / "storage") as hub.storage:
        shutil.copy(model, hub.storage.repository("all/files"))
        assert pull("maker/gated-gguf", models).exists()
    assert [request["Authorization"] for request in hub.storage.requests] == [None]


def test_a_proxy_is_used(hub, bonsai, models, monkeypatch):
    with MockHub(hub.root) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "example.invalid")
        try:
            assert pull("maker/Bonsai-gguf", models).exists()
        finally:
            close_session()
    assert (proxy.downloads, hub.downloads) == (["Bonsai-Q2_0.gguf"], [])


def test_a_large_file_comes_in_ranges(hub, bonsai, models, monkeypatch):
    monkeypatch.setattr(download, "_RANGE_BYTES", 50_000)
    assert pull("maker/Bonsai-gguf", models).read_bytes() == (bonsai / "Bonsai-Q2_0.gguf").read_bytes()
    assert [request["Range"] for request in hub.requests[:2]] == ["bytes=0-49999", "bytes=50000-99999"]


def test_a_gguf_that_cannot_be_served_is_not_kept(hub, models):
    write_tiny_model(hub.repository("maker/Turned") / "m-Q2_0.gguf", metadata={"oxibonsai.x": 1})
    with pytest.raises(NexaMuxError, match="OxiBonsai"):
        pull("maker/Turned", models)
    assert not list(models.iterdir())


def test_a_model_with_tensors_too_narrow_to_quantize_is_pulled(hub, models):
    checkpoint(
        hub.repository("maker/Hybrid"), "Lfm2ForCausalLM", [LFM2], {"embedding_norm": (64,)}, **LFM2_SETTINGS
    )
    assert pull("maker/Hybrid", models).name == "Hybrid-Q8_0.gguf"


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub, models):
    write_checkpoint(hub.root / "maker/Tiny-AWQ", quantization_config={"quant_method": "awq"})
    with pytest.raises(NexaMuxError, match="quantized with 'AWQ'"):
        pull("maker/Tiny-AWQ", models)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("", "should look like OWNER/NAME"),
        ("../up", "should look like OWNER/NAME"),
        ("maker/a--b", "Can't pull maker/a--b"),
        ("maker/absent", "was not found"),
        ("maker/empty", "neither GGUF nor safetensors"),
        ("maker/gated", "accept its terms"),
        ("maker/plain:Q4_K_M", "convert to Q8_0, Q4_0, F16, BF16, F32"),
        ("maker/Bonsai-gguf:Q8_0", "choices are PQ2_0, Q2_0"),
    ],
)
def test_failures_are_explained(hub, bonsai, models, spec, reason):
    hub.repository("maker/empty")
    write_checkpoint(hub.root / "maker/gated"), write_checkpoint(hub.root / "maker/plain")
    with pytest.raises(NexaMuxError, match=reason):
        pull(spec, models)


def test_a_folder_that_cannot_be_made_is_explained(bonsai, models):
    models.write_text("a file")
    with pytest.raises(NexaMuxError, match="File exists"):
        pull("maker/Bonsai-gguf", models)


def test_a_dropped_connection_is_explained(hub, models):
    hub.verify_request = lambda *_: False
    with pytest.raises(NexaMuxError, match="connection to Hugging Face failed"):
        pull("maker/any", models)
