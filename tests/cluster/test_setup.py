"""What needs no Ray node."""

import socket
from types import SimpleNamespace

import numpy as np
import pytest

from nexamux.backends.device import Run
from nexamux.cli.daemon import parse_settings
from nexamux.cluster.address import Address, Local, parse_cluster
from nexamux.cluster.environment import shared_token
from nexamux.cluster.processes import own_address, route_to
from nexamux.cluster.settings import NodeSettings, from_text, to_text
from nexamux.cluster.wire import pack_rows, unpack_rows
from nexamux.engine.faults import no_room
from nexamux.engine.request import Sampling
from nexamux.engine.sampler import Sampler
from nexamux.errors import NexaMuxError
from nexamux.server.errors import as_refusal
from nexamux.sizes import Share
from tests.daemon import run_command


@pytest.mark.parametrize(
    ("texts", "meant"),
    [
        (["local:2", " LOCAL : 2\n", "local=2", "local 2", "'local:2'"], Local(2)),
        (["10.0.0.1", "10.0.0.1:6379", "http://10.0.0.1:6379/", "“10.0.0.1” "], Address("10.0.0.1")),
        (["Head.lan:7000", "head.lan : 7000", "tcp://head.lan:7000"], Address("head.lan", 7000)),
        (["fd00::1", "[fd00::1]", "[FD00::1]:6379"], Address("fd00::1")),
    ],
)
def test_an_address_is_read_however_it_is_typed(texts, meant):
    assert {parse_cluster(text) for text in texts} == {meant}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        *((text, "number of nodes") for text in ("local", "local:0", "local:two", "local:17")),
        *((text, "the head's address") for text in ("auto", "2", "a,b", "a..b", "[1.2]", ":6379", "a:b")),
        ("ray://head:10001", "client proxy"),
        ("head:70000", "port"),
    ],
)
def test_a_bad_address_is_refused_with_advice(text, advice):
    with pytest.raises(NexaMuxError, match=advice):
        parse_cluster(text)


def test_a_flag_beats_the_variable_which_beats_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "config.toml").write_text('cluster = "head"\ncache_budget = "1GiB"')
    flags = ["--config", str(config)]
    assert (parse_settings(flags).cluster, parse_settings(flags).cache_budget) == (Address("head"), 1 << 30)
    monkeypatch.setenv("NEXAMUX_CLUSTER", "local:3")
    assert parse_settings(flags).cluster == Local(3)
    assert parse_settings([*flags, "--cluster", ""]).cluster is None


def test_a_nodes_own_settings_beat_the_daemons():
    daemons = NodeSettings(budget=1, threads=2, devices=("opencl:0",))
    assert NodeSettings(budget=3, host_budget=0, backend="cpu").over(daemons) == NodeSettings(
        budget=3, host_budget=0, threads=2, backend="cpu"
    )


def test_a_node_with_no_folders_looks_in_its_usual_one_and_the_daemons():
    daemons = from_text(to_text(NodeSettings(models=("/latin-\udce9",), budget=Share(0.5))), NodeSettings)
    merged = NodeSettings(usual_folder="/usual").over(daemons)
    assert (merged.models, merged.budget) == (("/usual", "/latin-\udce9"), Share(0.5))
    assert NodeSettings(models=("/own",), usual_folder="/usual").over(daemons).models == ("/own",)


def test_the_token_is_made_private_and_read_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(path := tmp_path / "ray/token"))
    with pytest.raises(NexaMuxError, match="token is missing"):
        shared_token()
    token = shared_token(create=True)
    assert len(token) == 64 and path.stat().st_mode & 0o777 == 0o600
    path.write_text(f"\ufeff{token} \r\n")
    assert shared_token(create=True) == token
    path.write_text("\n")
    with pytest.raises(NexaMuxError, match="should hold"):
        shared_token(create=True)


def test_a_port_that_is_taken_or_silent_is_named():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = Address(*taken.getsockname())
        with pytest.raises(NexaMuxError, match=f"can't listen on {address}: Address already in use"):
            own_address(address)
        with pytest.raises(NexaMuxError, match=f"reached at {address}: Connection refused"):
            route_to(address)


def test_without_ray_the_daemon_says_how_to_install_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    result = run_command("nexamuxd", "--port", 0, "--cluster", "local:2", env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1 and 'pip install ".[cluster]"' in result.stderr


def test_only_candidates_cross_the_network_with_their_ties_and_any_nan():
    rows = np.random.default_rng(0).standard_normal((4, 5000), np.float32)
    rows[1, [7, 8, 9, 10]] = 9
    rows[2, 77] = np.nan
    packed = pack_rows(rows, [Run(0, 1, [], True, 1, count) for count in (1, 3, 2, 0)])
    arrived = unpack_rows(packed)
    assert [np.flatnonzero(row != -np.inf).tolist() for row in arrived[:2]] == [
        [rows[0].argmax()],
        [7, 8, 9, 10],
    ]
    assert np.isnan(arrived[2, 77]) and np.array_equal(arrived[3], rows[3])
    assert sum(len(part) for row in packed[1][:2] for part in row) == 5 * 8


def test_only_the_drawn_token_crosses_the_network_under_default_sampling():
    rows = np.random.default_rng(0).standard_normal((4, 5000), np.float32)
    rows[3, 77] = np.nan
    whole, partial = (Sampler(Sampling(top_p=0.9, seed=1)) for _ in range(2))
    packed = pack_rows(rows, [Run(10, 6, [], True, 4, chooser=partial.chooser())])
    arrived = unpack_rows(packed)
    for at in range(3):
        assert partial.choose(arrived[at], [0] * (13 + at)) == whole.choose(rows[at], [0] * (13 + at))
    assert sum(len(part) for row in packed[1][:3] for part in row) == 3 * 8 and np.isnan(arrived[3, 77])


def test_having_no_node_is_a_503_that_may_be_retried():
    memory = SimpleNamespace(usable=[], pagers=[], remote=True)
    refusal = as_refusal(no_room(memory, SimpleNamespace(name="m")))
    assert (refusal.status, refusal.code, "Retry-After" in refusal.headers) == (503, "no_node", True)
