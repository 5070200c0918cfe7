import openai
import pytest

from tests.daemon import running_daemon

KEY = "-s3cret"
SITE = "http://localhost:3000"
BODY = {"model": "tiny", "prompt": "a private prompt", "max_tokens": 2, "stream": True}


@pytest.fixture(scope="module")
def locked(folder):
    arguments = ("--models", folder, "--backend", "cpu", "--threads", 1, "--allow-origin", SITE + "/")
    with running_daemon(*arguments, api_key=KEY) as daemon:
        yield daemon


@pytest.mark.parametrize("path", ["/status", "/v1/models", "/v1/completions", "/nothing"])
@pytest.mark.parametrize("headers", [{}, {"Authorization": KEY}, {"x-api-key": KEY[:-1]}, {"x-api-key": "é"}])
def test_a_missing_or_wrong_key_is_refused(locked, path, headers):
    reply = locked.call(path, headers=headers)
    assert (reply.status, reply.json()["error"]["code"]) == (401, "invalid_api_key")


def test_health_needs_no_key(locked):
    assert locked.call("/health", headers={}).status == 200


def test_the_key_works_in_either_header_and_under_any_host_name(locked):
    assert locked.call("/status", headers={"x-api-key": KEY, "Host": "llm.example"}).status == 200
    with locked.client() as client:
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


def test_the_log_has_no_prompt_or_key(locked):
    assert locked.call("/v1/completions", BODY).status == 200
    assert KEY not in locked.log and "private" not in locked.log


def test_a_listed_origin_may_ask_leave_stream_and_read_errors(locked):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = locked.call("/v1/completions", headers={"Origin": SITE} | asking, method="OPTIONS")
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    stream = locked.call("/v1/completions", BODY, {"Origin": SITE, "x-api-key": KEY})
    refused = locked.call("/v1/completions", BODY, {"Origin": SITE})
    assert [reply.status for reply in (preflight, stream, refused)] == [204, 200, 401]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, stream, refused)} == {SITE}


@pytest.mark.parametrize("origin", ["http://elsewhere.example", "http://localhost:3001", "null", "http://é"])
def test_a_foreign_origin_is_refused_even_with_the_key(daemon, locked, origin):
    for server in (daemon, locked):
        reply = server.call("/v1/completions", BODY, {"Origin": origin, "x-api-key": KEY})
        assert reply.status == 403
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_the_daemons_own_origin_is_admitted(daemon):
    assert daemon.call("/status", headers={"Origin": daemon.url}).status == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("LocalHost:1", 200),
        ("[::1]:1", 200),
        ("rebound.example", 403),
        ("127.0.0.1.example", 403),
        ("[", 403),
    ],
)
def test_a_keyless_daemon_answers_only_to_loopback_names(daemon, host, status):
    assert daemon.call("/status", headers={"Host": host}).status == status


def test_a_listed_host_is_admitted(folder):
    with running_daemon("--models", folder, "--backend", "cpu", "--allow-host", "LLM.example") as daemon:
        assert daemon.call("/status", headers={"Host": "llm.example:8443"}).status == 200
        assert daemon.call("/status", headers={"Host": "other.example"}).status == 403
