import json
import re
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len
from rich.console import Console

from nexamux.cli.gauges import PLAIN, Marks, budget_bar, layer_strip
from nexamux.cli.status_page import StatusPage
from nexamux.server.metrics import Snapshot
from nexamux.status import Alias
from tests.cli.statuses import clustered, crowded, eventful, model, status
from tests.daemon import run_command


def page(report, width=80, every_model=False, **console):
    console = Console(width=width, **console)
    return StatusPage(report, console, Marks(), every_model).whole().plain


def bar(report, device, width):
    marks = Marks()
    marks.update(report.models)
    return budget_bar(report, device, marks, PLAIN, width).plain


def test_the_bar_is_split_by_size_and_shows_even_the_smallest_part():
    models = [model("a", "#" * 49 + "|#", kv=1), model("absent", ".|."), model("c", "#" * 24 + "|#")]
    assert bar(status(models), 0, 42) == "[" + "A" * 18 + "C" * 10 + "=+" + "." * 10 + "]"


def test_many_small_parts_leave_free_space_its_true_share():
    assert bar(crowded(), 0, 102).count(".") in (69, 70)  # 699 MiB of 1000


def test_each_devices_bar_holds_its_own_share_of_a_split_model():
    report = status([model("a", "#" * 10 + " " + "#" * 49 + "|#")], devices=2)
    assert [bar(report, device, 102).count("A") for device in (0, 1)] == [10, 49]  # one cell goes to scratch


@pytest.mark.parametrize(
    ("units", "width", "several", "expected"),
    [
        ("#o.|#", 78, False, "#o.|#"),
        ("## o.|#.", 78, True, "0:## 1:o.|#."),
        ("## |#.", 78, True, "0:## 1:|#."),
        ("##|# .", 78, True, "0:##|# 1:."),
        ("#" * 101 + "." * 89 + "o" * 10 + "|" + "#" * 50, 26, False, "#" * 10 + ":" + "." * 8 + "o|#####"),
    ],
)
def test_the_strip_has_a_cell_a_unit_until_room_runs_out(units, width, several, expected):
    assert layer_strip(model("a", units), "", PLAIN, width, several).plain == expected


def test_a_model_with_no_device_yet_still_has_a_strip():
    assert layer_strip(model("a", "..|.", placements=[]), "", PLAIN, 78, True).plain == "..|."


def test_a_model_keeps_its_letter_while_others_come_and_go():
    marks, models = Marks(), crowded().models
    marks.update(models)
    assert [marks.of(f"model-{i:03}").sign for i in (0, 5, 11, 179)] == [" ", "A", "B", "*"]
    models[5], models[100] = model("model-005", ".|."), model("model-100")
    marks.update(models)
    assert [marks.of(f"model-{i:03}").sign for i in (5, 11, 100)] == [" ", "B", "A"]


@pytest.mark.parametrize("width", [50, 80, 110])
@pytest.mark.parametrize("colour", [None, "256"])
def test_every_line_fits_and_no_name_is_cut(width, colour):
    wide = status([model("模型" * 11 + str(i), "#" * 126 + "|" + "." * 99) for i in range(100)], budget=10**6)
    for report in (status([]), eventful(), crowded(), wide):
        report.problems = ["no " * 60, "x" * 300]
        shown = page(report, width, color_system=colour)
        assert max(map(cell_len, shown.splitlines())) == width
        assert all(m.name in shown for m in report.models if m.name.isprintable())
        assert shown.count("x") >= 300 and "\x1b" not in shown and "\u202e" not in shown


def test_everything_is_told_in_plain_words():
    report = eventful()
    report.aliases = [Alias("b\x1b", "kept")]
    shown = re.sub(r"\s+", " ", page(report))
    for expected in (
        "0: Chip X opencl 579 MiB of 1000 MiB used",
        "A-Z weights 530 MiB = KV 48 MiB + scratch 1 MiB . free 421 MiB",
        "host RAM 70 MiB weights + 5 MiB KV of 900 MiB",
        "! Another program took memory",
        "A split 76% of 340 MiB 80 MiB 42.1 1 2 0:#################### 1:##oo..##oo..|##",
        "[>>>> ] reading a prompt 1,024 of 4,096 tokens, 310 tok/s",
        "pinned, priority -3, TTL 300 s, 5 MiB spilled",
        "needs a larger budget",
        "reading 7 more",
        "b\\x1b is kept",
    ):
        assert expected in shown
    assert re.search(
        r"in 260 MiB split \(took 1.5 s\) .* out 210 MiB .*\(for weights of split\) .* kept", shown
    )


def test_of_many_models_the_busy_come_first_and_the_idle_are_only_named():
    report = crowded()
    report.models[199].queued = 1
    shown = page(report)
    assert shown.count("context 8192") == 31 and "169 only in their files" in shown
    assert re.search(r"model-\d+", shown)[0] == "model-199"
    assert page(report, every_model=True).count("context 8192") == 200


def test_status_shows_a_real_daemon_plainly_in_a_pipe(daemon, daemon_env):
    daemon.status()  # waits for every header
    daemon.call("/v1/completions", {"model": "tiny", "prompt": "1", "max_tokens": 4, "ignore_eos": True})
    shown = run_command("nexamux", "status", env=daemon_env).stdout
    assert "of 2 GiB used" in shown and "##|#" in shown
    assert re.search(r"A tiny +100% of .* [\d.]+ +- +-\n", shown) and re.search(r" in .* tiny \(took", shown)
    assert "[red]bro\\x1b[2Jken\\n" in re.sub(r"\n +", "", shown) and "\x1b" not in shown


def test_json_is_the_daemons_status(daemon, daemon_env):
    shown = run_command("nexamux", "status", "--json", "--url", f"{daemon.url}/v1/", env=daemon_env).stdout
    assert json.loads(shown) == daemon.call("/status").json()


def test_status_loads_nothing_slow(daemon_env):
    imports = run_command("nexamux", "status", env=daemon_env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "nexamux.status" in imports
    assert not re.search("numpy|aiohttp|asyncio|prompt_toolkit|rich.progress", imports)


def test_a_missing_key_is_explained(daemon):
    result = run_command("nexamux", "status", "--url", daemon.url)
    assert result.returncode == 1 and "NEXAMUX_API_KEY" in result.stderr


@pytest.mark.parametrize("name", ["status", "top"])
def test_a_missing_daemon_is_explained(name):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        result = run_command("nexamux", name, "--url", f"127.0.0.1:{unanswered.getsockname()[1]}")
    assert result.returncode == 1 and "start one with `nexamuxd`" in result.stderr


@pytest.mark.parametrize("width", [50, 110])
def test_every_node_is_shown_with_its_name_as_text(width):
    text = page(clustered(), width)
    assert max(map(cell_len, text.splitlines())) <= width and not {"\x1b", "\u202e"} & set(text)
    flat = " ".join(text.split())
    assert "attic up 10.0.0.1 hop 0.4 ms, 110 MiB/s cache 30 MiB of 900 MiB" in flat
    assert "old refused 10.0.0.3 ! Node old has NexaMux <img" in flat
    assert "0:##|# also on 1," in flat


def test_the_metrics_have_every_node():
    report = clustered()
    families = text_string_to_metric_families(Snapshot(report, {}).render().decode())
    found = {(s.name, s.labels.get("node")): s.value for family in families for s in family.samples}
    assert [found["nexamux_node_up", node.name] for node in report.nodes] == [1, 1, 0]
    assert found["nexamux_node_cache_bytes", "attic"] == 30 << 20
    assert found["nexamux_device_budget_bytes", report.nodes[1].name] == 1000 << 20
