import pytest

from tests.daemon import running_daemon, wait_until
from tests.model_files import write_tiny_model


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Either large model can be pinned, but not both."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("small", "brief", "tuned"):
        write_tiny_model(folder / f"{name}.gguf")
    for name in ("large-a", "large-b"):
        write_tiny_model(folder / f"{name}.gguf", layers=40)
    arguments = ("--models", folder, "--budget", "11MiB", "--backend", "cpu", "--threads", 1)
    with running_daemon(*arguments, api_key="k") as daemon:
        yield daemon
        assert "Traceback" not in daemon.log


def control(daemon, action, model, expect=200, **settings):
    reply = daemon.call(f"/models/{action}", {"model": model, **settings})
    assert reply.status == expect, reply.body
    return reply.json() if expect == 200 else reply.json()["error"]


def complete(daemon, model, **fields):
    return daemon.call(
        "/v1/completions", {"model": model, "prompt": "1", "ignore_eos": True, **fields}
    ).json()


def test_load_and_unload(daemon):
    loaded = control(daemon, "load", "small")
    assert loaded["resident_bytes"] == loaded["weight_bytes"] == daemon.model("small").resident_bytes
    assert control(daemon, "unload", "SMALL:latest")["resident_bytes"] == 0


def test_a_pin_stays_and_one_that_cannot_fit_changes_nothing(daemon):
    control(daemon, "set", "large-a", pin=True)
    wait_until(lambda: all(daemon.model("large-a").resident_units))
    complete(daemon, "large-b", max_tokens=2)
    assert all(daemon.model("large-a").resident_units)
    assert "pinned" in control(daemon, "unload", "large-a", 400)["message"]

    refusal = control(daemon, "set", "large-b", 400, pin=True, priority=3)
    assert refusal["param"] == "pin" and "11 MiB" in refusal["message"]
    assert control(daemon, "show", "large-b")["settings"] == {}

    control(daemon, "set", "large-a", pin=None)
    control(daemon, "set", "large-b", pin=True, priority=3)
    assert daemon.model("large-b").pinned and daemon.model("large-b").priority == 3
    control(daemon, "set", "large-b", pin=False)


def test_context_and_ttl(daemon):
    assert control(daemon, "set", "brief", context=20, ttl="50ms")["context_length"] == 20
    assert complete(daemon, "brief")["usage"]["total_tokens"] == 20
    wait_until(lambda: daemon.model("brief").resident_bytes == 0)
    assert control(daemon, "set", "brief", context=None) | {"resident_bytes": 0} == control(
        daemon, "show", "brief"
    )
    assert daemon.model("brief").context_length == 512


def test_a_request_beats_its_alias_which_beats_its_model(daemon):
    greedy = complete(daemon, "tuned", temperature=0, max_tokens=30)["choices"]
    control(daemon, "set", "tuned", temperature=0, max_tokens=3)
    control(daemon, "set", "Longer", alias_of="tuned.gguf", max_tokens=30)
    paged_in = daemon.status().devices[0].paged_in_bytes
    reply = complete(daemon, "longer:latest")
    assert (reply["model"], reply["choices"]) == ("Longer", greedy)
    assert daemon.status().devices[0].paged_in_bytes == paged_in
    assert complete(daemon, "longer", temperature=1, seed=1)["choices"] != greedy
    assert complete(daemon, "longer", max_completion_tokens=5)["usage"]["completion_tokens"] == 5
    assert complete(daemon, "tuned")["usage"]["completion_tokens"] == 3

    listed = daemon.call("/v1/models").json()["data"][-1]
    assert (listed["id"], listed["alias_of"], listed["context_length"]) == ("Longer", "tuned", 512)
    assert listed == daemon.call("/v1/models/longer").json()
    assert "set `pin` on 'tuned'" in control(daemon, "set", "longer", 400, pin=True)["message"]
    assert "alias itself" in control(daemon, "set", "chain", 400, alias_of="longer")["message"]
    control(daemon, "unalias", "LONGER")
    assert complete(daemon, "longer")["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("action", "model", "settings", "status", "cause"),
    [
        ("set", "absent", {"pin": True}, 404, "Known models"),
        ("set", None, {"pin": True}, 400, "`model` is required"),
        ("set", "small", {"pinn": None}, 400, "did you mean `pin`"),
        ("set", "small", {"ttl": "soon"}, 400, "5m"),
        ("set", "small", {"context": 0}, 400, "`context`"),
        ("set", "small", {"alias_of": "tuned"}, 400, "a file's name"),
        ("set", "a\nb", {"alias_of": "tuned"}, 400, "printable"),
        ("set", "new", {"alias_of": "absent"}, 404, "absent"),
        ("unalias", "small", {}, 400, "no alias"),
    ],
)
def test_a_mistake_is_named(daemon, action, model, settings, status, cause):
    assert cause in control(daemon, action, model, status, **settings)["message"]


@pytest.mark.parametrize("action", ["show", "set", "load", "unload", "unalias"])
def test_control_needs_the_key_and_an_allowed_origin(daemon, action):
    body = {"model": "small"}
    assert daemon.call(f"/models/{action}", body, {}).status == 401
    assert (
        daemon.call(f"/models/{action}", body, {"x-api-key": "k", "Origin": "http://other.test"}).status
        == 403
    )
