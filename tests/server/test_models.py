import openai
import pytest

from tests.daemon import running_daemon
from tests.model_files import write_tiny_model


def test_models_are_listed_with_their_context(client, folder):
    listed = {model.id: model for model in client.models.list()}
    assert {"tiny", "plain", "endless"} <= listed.keys() and "broken" not in listed
    assert listed["tiny"].context_length == 512
    assert 512 < listed["endless"].context_length < 1 << 20
    assert listed["tiny"].created == int((folder / "tiny.gguf").stat().st_mtime)
    assert client.models.retrieve("Tiny.gguf") == listed["tiny"]


def test_a_new_file_is_served_and_a_removed_one_is_not(client, folder):
    (folder / "más").mkdir()
    path = write_tiny_model(folder / "más" / "new model.gguf")
    assert "new model" in [model.id for model in client.models.list()]
    assert client.models.retrieve("más/new model").id == "new model"
    path.unlink()
    assert "new model" not in [model.id for model in client.models.list()]


def test_an_unknown_model_is_a_404_that_lists_the_known_ones(client):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        client.completions.create(model="gpt-4", prompt="1", stream=True)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_status_accounts_for_the_budget_and_lists_rejected_files(daemon, client):
    client.completions.create(model="tiny", prompt="1", max_tokens=1)
    status = daemon.status()
    [device] = status.devices
    assert 0 < device.used_bytes <= device.peak_bytes <= device.budget_bytes == 512 << 20
    assert next(model for model in status.models if model.name == "tiny").resident_bytes > 0
    assert any(rejection.file.endswith("broken.gguf") for rejection in status.rejected)


def test_the_kv_type_and_the_host_budget_reach_the_engine(daemon, folder):
    arguments = ("--models", folder, "--budget", "512MiB", "--backend", "cpu", "--threads", 1)
    with running_daemon(*arguments, "--kv-type", "q8_0", "--host-budget", 0) as frugal:
        assert frugal.model("endless").context_length > 1.5 * daemon.model("endless").context_length
        assert (
            frugal.status().devices[0].host_budget_bytes == 0 < daemon.status().devices[0].host_budget_bytes
        )
