"""One daemon on `local:2`, which a third node joins. The tests run in order, since Ray starts slowly."""

import fcntl
import ipaddress
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import platformdirs
import psutil
import pytest

from nexamux import __version__
from nexamux.cluster.settings import VARIABLE, NodeSettings, to_text
from nexamux.weights.tensor import TensorType
from tests.cluster.nodes import (
    TOKEN,
    actor_of,
    are_gone,
    head_of,
    kill_node,
    node,
    raylet_of,
    running_node,
    wait_for_node,
)
from tests.daemon import run_command, running_daemon, wait_until
from tests.model_files import write_tiny_model
from tests.weights.splitting import split

PROMPT = list(b"Only the hidden state passes between.")
BUDGET = 4 << 20
THIRD = "<b>third</b> 模型"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No node holds the KV of `large`'s prompt, so that must be split."""
    folder, spare = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("spare")
    write_tiny_model(folder / "small.gguf", context=4096)
    sizes = {"layers": 14, "hidden": 64, "ffn": 128, "kv_heads": 4}
    write_tiny_model(folder / "large.gguf", "qwen3", TensorType.Q8_0, **sizes)
    for arch in ("qwen35moe", "gemma3"):
        write_tiny_model(folder / f"{arch}.gguf", arch)
    split(write_tiny_model(spare / "whole.gguf", type=TensorType.Q8_0, seed=1), folder / "parts.gguf", 8)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    with running_daemon("--models", folder, "--backend", "cpu", "--threads", 1) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def daemon(folder, tmp_path_factory):
    env = TOKEN | {"NEXAMUX_CLUSTER": "local:2", "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    with running_daemon("--models", folder, "--backend", "cpu", "--budget", BUDGET, env=env) as daemon:
        yield daemon
        assert "Traceback" not in daemon.log and "\x1b" not in daemon.log


@pytest.fixture(scope="module")
def third(daemon, tmp_path_factory):
    """It has no model of its own."""
    home = tmp_path_factory.mktemp("third")
    (home / "models").mkdir()
    kernels = os.environ.get("POCL_CACHE_DIR") or platformdirs.user_cache_dir("pocl/kcache")  # other tests'
    env = {"NEXAMUX_BUDGET": "5MiB", "PYTHONPATH": str(home), "POCL_CACHE_DIR": kernels}
    flags = (
        "--name",
        THIRD,
        "--models",
        home / "models",
        "--cache-budget",
        "6.5MiB",
        "--host-budget",
        "100KiB",
    )
    with running_node(home, "join", head_of(daemon), *flags, env=env) as process:
        process.home = home
        wait_for_node(daemon, THIRD, "up")
        yield process


def body(model, **options):
    prompt = PROMPT * (8 if model == "large" else 1)
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": 12,
        "temperature": 0,
        "ignore_eos": True,
    } | options


def complete(daemon, model, **options):
    reply = daemon.call("/v1/completions", body(model, **options))
    assert reply.status == 200, reply.body
    return reply.json()["choices"]


def stream(daemon, model, **options):
    with ExitStack() as stack:
        stack.callback((connection := daemon.connect()).close)
        connection.request("POST", "/v1/completions", json.dumps(body(model, stream=True, **options)))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0]["text"]


def ray_folder(daemon):
    head = next(p for p in psutil.Process(daemon.pid).children(True) if p.name() == "gcs_server")
    [logs] = [word.partition("=")[2] for word in head.cmdline() if word.startswith("--log_dir=")]
    return Path(logs).parents[2]


def nodes_of(daemon, model):
    devices = daemon.status().devices
    return [devices[p.device].node for p in daemon.model(model).placements if not p.replica]


def test_the_nodes_have_their_own_cores_and_everything_listens_on_loopback(daemon):
    status = daemon.status()
    assert [(n.name, n.state, n.version) for n in status.nodes] == [
        (f"local-{n}", "up", __version__) for n in "12"
    ]
    assert [(d.node, d.budget_bytes) for d in status.devices] == [("local-1", BUDGET), ("local-2", BUDGET)]
    first, second = (set(raylet_of(daemon.pid, n.name).cpu_affinity()) for n in status.nodes)
    assert not first & second or "share" in daemon.log
    processes = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children(True)]
    ends = [end for p in processes for c in p.net_connections() for end in (c.laddr, c.raddr) if end]
    assert len(ends) > 10
    assert all(ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends)
    scripts = {Path(word).name for process in processes for word in process.cmdline()[:3]}
    assert not scripts & {"dashboard.py", "agent.py", "main.py"}


def test_the_token_is_in_no_command_line_log_or_file(daemon):
    [token] = TOKEN.values()
    processes = psutil.Process(daemon.pid).children(True)
    assert not any(token in word for process in processes for word in process.cmdline())
    files = [path for path in ray_folder(daemon).rglob("*") if path.is_file()]
    assert files and token not in daemon.log and not any(token.encode() in p.read_bytes() for p in files)


@pytest.mark.parametrize("model", ["small", "parts", "gemma3", "qwen35moe", "large"])
def test_greedy_text_is_one_machines(daemon, alone, model):
    assert complete(daemon, model) == complete(alone, model)
    assert len(nodes_of(daemon, model)) == (2 if model == "large" else 1)
    assert not any(node.fetched_bytes for node in daemon.status().nodes)  # each maps the file itself


def test_any_sampling_gives_one_machines_text_with_requests_at_once(daemon, alone):
    settings = [
        {"temperature": 1, "top_p": 0.9, "logit_bias": {"66": 2}},
        {"temperature": 1.5, "top_k": 5, "repeat_penalty": 1.3},
        {"frequency_penalty": 0.7, "logit_bias": {"65": -3}},
        {"logprobs": 3},
    ]

    def answers(server):
        with ThreadPoolExecutor(4) as clients:
            return list(clients.map(lambda options: complete(server, "large", seed=3, **options), settings))

    assert answers(daemon) == answers(alone)
    assert all(device.peak_bytes <= BUDGET for device in daemon.status().devices)


def test_one_machine_never_imports_ray(daemon, alone):
    def has_ray(server):
        return "_raylet" in Path(f"/proc/{server.pid}/maps").read_text()

    assert alone.call("/metrics").status == 200 and has_ray(daemon) and not has_ray(alone)


def test_a_client_without_the_token_is_refused(daemon):
    result = run_command("nexamux", "cluster", "check", head_of(daemon), env={"RAY_AUTH_TOKEN": "guess"})
    assert result.returncode == 1 and "refused the token" in result.stderr


def test_a_reply_outlives_its_nodes_actor_which_comes_back(daemon, alone):
    pieces = stream(daemon, "small", max_tokens=400)
    text = next(pieces)
    [name] = nodes_of(daemon, "small")
    actor_of(daemon.pid, name).kill()
    assert text + "".join(pieces) == "".join(stream(alone, "small", max_tokens=400))
    wait_until(lambda: re.search(f"Node {name} (stopped|was restarted)", daemon.log))
    wait_for_node(daemon, name, "up")


def test_a_node_that_joins_brings_its_own_settings(daemon, third):
    assert [device.budget_bytes for device in daemon.status().devices if device.node == THIRD] == [5 << 20]
    assert node(daemon, THIRD).cache_budget_bytes == 6656 << 10
    assert f"{THIRD}  up" in run_command("nexamux", "status", "--url", daemon.url).stdout
    assert f'nexamux_node_up{{node="{THIRD}"}} 1' in daemon.call("/metrics").body.decode()


def test_a_split_reply_outlives_a_node_and_the_newcomer_fetches_only_its_layers(daemon, alone, third, folder):
    options = {"max_tokens": 120, "temperature": 1, "seed": 1}
    pieces = stream(daemon, "large", **options)
    text = next(pieces)
    doomed = next(name for name in nodes_of(daemon, "large") if name != THIRD)
    kill_node(daemon.pid, doomed)
    assert daemon.model("large").running + daemon.model("large").queued
    assert text + "".join(pieces) == "".join(stream(alone, "large", **options))
    assert doomed in wait_for_node(daemon, doomed, "lost").notice
    assert complete(daemon, "large") == complete(alone, "large")
    assert THIRD in nodes_of(daemon, "large")
    assert 0 < node(daemon, THIRD).fetched_bytes < (folder / "large.gguf").stat().st_size * 0.9


def test_a_node_that_hangs_is_given_up(daemon, third):
    [name] = [node.name for node in daemon.status().nodes if node.state == "up" and node.name != THIRD]
    for process in (raylet_of(daemon.pid, name), actor_of(daemon.pid, name)):
        process.suspend()
    assert "has not answered" in wait_for_node(daemon, name, "lost").notice
    kill_node(daemon.pid, name)


def test_only_the_same_content_counts_as_the_nodes_own_copy(daemon, alone, third, folder, tmp_path):
    own = third.home / "models"
    write_tiny_model(own / "small.gguf", context=4096, seed=9)
    assert (own / "small.gguf").stat().st_size == (folder / "small.gguf").stat().st_size
    shutil.copy(folder / "gemma3.gguf", own / "another name.gguf")
    before = node(daemon, THIRD).fetched_bytes
    assert complete(daemon, "gemma3") == complete(alone, "gemma3")
    assert node(daemon, THIRD).fetched_bytes == before
    assert complete(daemon, "small") == complete(alone, "small")
    assert node(daemon, THIRD).fetched_bytes > before

    # The node's copy is cut short while it is mapped, and then the daemon's is replaced.
    os.truncate(own / "another name.gguf", 100)
    assert complete(daemon, "gemma3") == complete(alone, "gemma3")
    old = complete(daemon, "small")
    write_tiny_model(tmp_path / "new.gguf", context=4096, seed=5).replace(folder / "small.gguf")
    assert complete(daemon, "small") == complete(alone, "small") != old


def test_spilled_kv_stays_on_its_node_within_its_bound(daemon, alone, third):
    def turn(byte):
        return daemon.call("/v1/completions", body("small", prompt=[byte] * 70)).json()

    first = turn(1)
    assert daemon.call("/models/unload", {"model": "small"}).status == 200
    assert daemon.model("small").spilled_bytes > 0
    again = turn(1)
    assert again["choices"] == first["choices"] and again["usage"]["prompt_tokens_details"]["cached_tokens"]
    turn(2), daemon.call("/models/unload", {"model": "small"})
    [device] = [device for device in daemon.status().devices if device.budget_bytes]
    assert 0 < device.spilled_bytes <= device.host_budget_bytes == 100 << 10


def test_a_fetch_stalls_no_other_model_and_a_full_cache_makes_room(daemon, alone, third, folder, tmp_path):
    # Too large for the node's budget, so its experts are routed one by one, and for its cache beside others.
    write_tiny_model(tmp_path / "new", "mixtral", TensorType.Q8_0, layers=3, experts=8).replace(
        folder / "moe.gguf"
    )
    expected = complete(alone, "parts")
    assert complete(daemon, "parts") == expected
    with ThreadPoolExecutor(1) as client, (third.home / "cache/nexamux/weights/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as another daemon's fetch would hold it
        fetching = client.submit(complete, daemon, "moe")
        wait_until(lambda: any(model.name == "moe" and model.queued for model in daemon.status().models))
        assert complete(daemon, "parts") == expected and not fetching.done()
    assert fetching.result() == complete(alone, "moe")
    assert daemon.model("moe").weight_bytes > 5 << 20
    before = node(daemon, THIRD).fetched_bytes
    assert complete(daemon, "parts") == expected
    assert node(daemon, THIRD).fetched_bytes > before and node(daemon, THIRD).cache_bytes <= 6656 << 10

    write_tiny_model(tmp_path / "new", type=TensorType.F32, layers=4).replace(folder / "vast.gguf")
    refusal = daemon.call("/v1/completions", body("vast")).json()["error"]["message"]
    assert f"On node {THIRD}, its `cache_budget` of 6.5 MiB has no room" in refusal


def test_check_reports_each_node(daemon, third):
    result = run_command("nexamux", "cluster", "check", head_of(daemon), "--backend", "cpu", env=TOKEN)
    assert f"{THIRD} (127.0.0.1): up, NexaMux {__version__}\n  hop " in result.stdout
    assert "of 6.5 MiB" in result.stdout and "budget 5 MiB, host 100 KiB" in result.stdout
    # Ray may not have missed the killed nodes yet, and then they are reported too.
    assert result.returncode == (": lost" in result.stdout)


def restart(third, prelude):
    (third.home / "sitecustomize.py").write_text(prelude)
    actor_of(third.pid, THIRD).kill()


@pytest.mark.opencl
def test_a_restarted_node_splits_between_opencl_and_its_cpu_from_its_cache(daemon, alone, third):
    def scores(server, model):
        [choice] = complete(server, model, max_tokens=0, echo=True, logprobs=0)
        return np.array(choice["logprobs"]["token_logprobs"][1:])

    scores(daemon, "parts")
    settings = NodeSettings(models=(str(third.home / "models"),), devices=("opencl:0=4MiB", "cpu=4MiB"))
    restart(third, f"import os\nos.environ[{VARIABLE!r}] = {to_text(settings)!r}\n")
    wait_for_node(daemon, THIRD, "lost"), wait_for_node(daemon, THIRD, "up")
    assert scores(daemon, "parts") == pytest.approx(scores(alone, "parts"), abs=0.3)
    assert node(daemon, THIRD).fetched_bytes == 0 < node(daemon, THIRD).cache_bytes

    found, expected = scores(daemon, "large"), scores(alone, "large")
    devices = daemon.status().devices
    assert {devices[p.device].backend for p in daemon.model("large").placements} == {"opencl", "cpu"}
    assert found == pytest.approx(expected, abs=0.3) and expected.std() > 0.6
    assert complete(daemon, "large") == complete(daemon, "large", logit_bias={"0": 0.001})  # whole rows


def test_a_node_of_another_version_is_refused_by_name(daemon, third):
    restart(third, "import nexamux\nnexamux.__version__ = '0.0.1'\n")
    assert f"Node {THIRD} has NexaMux 0.0.1, but needs" in wait_for_node(daemon, THIRD, "refused").notice


def test_nothing_is_left_when_the_daemon_is_killed(daemon):
    processes = psutil.Process(daemon.pid).children(True)
    folder = ray_folder(daemon)
    daemon.process.kill()
    wait_until(lambda: are_gone(processes))
    assert folder.name.startswith("nexamux-ray-") and not folder.exists()
