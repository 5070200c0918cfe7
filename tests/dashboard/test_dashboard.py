"""The dashboard in Chromium: against a real daemon, but for states that only made-up statuses reach."""

import json
import re
import shutil

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from nexamux.sizes import format_bytes
from nexamux.status import Alias
from tests.cli.stand_in import events
from tests.cli.statuses import clustered, crowded, eventful, model, status
from tests.conftest import missing
from tests.daemon import PATIENCE_SECONDS, running_daemon
from tests.model_files import write_tiny_model

KEY = "s3crét"
MARKUP = "<img src=x onerror=alert(1)>"
QUIET_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Its budget holds one of the two models, and part of the other."""
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate([MARKUP, "plain"]):
        write_tiny_model(folder / f"{name}.gguf", seed=seed, layers=24)
    arguments = ("--models", folder, "--budget", "7MiB", "--backend", "cpu", "--threads", 1)
    with running_daemon(*arguments, api_key=KEY) as daemon:
        daemon.api_key = KEY.encode()
        daemon.status()  # waits for the headers
        yield daemon
        assert "Traceback" not in daemon.log


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since each takes Chromium a second to open."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("No Chromium on the PATH: install chromium to test the dashboard.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET_FLAGS)
        page = browser.new_page(reduced_motion="reduce", color_scheme="dark")
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.clock.install()
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda said: "Failed to load" in said.text or page.faults.append(said.text))
        yield page


@pytest.fixture
def visit(tab, daemon):
    def visit(report=None, width=1024):
        """Signs in, or with a `report`, shows that instead of the daemon's."""
        tab.set_viewport_size({"width": width, "height": 640})
        if report:
            tab.route("**/status?*", lambda route: route.fulfill(body=msgspec.json.encode(report)))
        tab.goto(daemon.url)
        if not report:
            sign_in(tab, KEY)
        expect(tab.locator("#connection")).to_have_text("Live")
        return tab

    tab.faults.clear()
    yield visit
    tab.unroute_all(behavior="ignoreErrors")
    tab.evaluate("localStorage.clear(); sessionStorage.clear()")
    # The console is told of anything that the security policy stops, such as a call to another host.
    assert not tab.faults and not tab.locator("main img").count()


def sign_in(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def row(page, name):
    return page.locator(".model").filter(has=page.get_by_role("heading", name=name, exact=True))


def tiers(cells):
    return cells.evaluate_all("cells => cells.map(cell => cell.dataset.tier)")


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn").last


def test_the_files_need_no_key_and_forbid_framing_and_foreign_code(daemon):
    for method in ("GET", "HEAD"):
        reply = daemon.call("/", headers={}, method=method)
        assert (reply.status, reply.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    policy = reply.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert daemon.call("/dashboard/main.js", headers={}).status == 200
    assert daemon.call("/dashboard/../pages.py").status == 404
    assert daemon.call("/status", headers={}).status == 401


def test_the_key_is_kept_for_the_tab_until_it_is_forgotten(visit):
    page = visit()
    page.reload()
    expect(row(page, "plain")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0
    page.get_by_role("button", name="Forget key").click()
    sign_in(page, "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    page.get_by_label("Remember").check()
    page.get_by_label("API key").focus()
    sign_in(page, f" {KEY} ")
    expect(row(page, "plain")).to_be_visible()
    assert page.evaluate("Object.values(localStorage)") == [KEY]


def test_layers_move_as_one_conversation_switches_models(visit, daemon):
    page = visit()
    page.get_by_role("button", name="Options").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("12")
    messages = []
    for name in (MARKUP, "plain"):
        page.get_by_label("Model", exact=True).select_option(name)
        turn = say(page, "<b>Hi</b>")
        expect(turn.locator(".facts")).to_contain_text("12 tokens")
        messages.append({"role": "user", "content": "<b>Hi</b>"})
        body = {"model": name, "messages": messages, "temperature": 0, "max_tokens": 12}
        reply = daemon.call("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
        assert turn.locator(".reply").text_content() == reply
        messages.append({"role": "assistant", "content": reply})
        expect(row(page, name).locator("[data-tier=file]")).to_have_count(0)

    evicted = daemon.model(MARKUP)
    assert {"device", "file"} == set(evicted.unit_tiers)
    expect(row(page, MARKUP)).to_contain_text(f"{format_bytes(evicted.resident_bytes)} of")
    assert tiers(row(page, MARKUP).locator("i")) == evicted.unit_tiers
    assert tiers(page.locator("#chat-strips i")) == evicted.unit_tiers + daemon.model("plain").unit_tiers
    expect(page.locator(".event", has_text="for weights of plain")).to_contain_text(MARKUP)
    for chart in ("#occupancy", "#speed"):
        expect(page.locator(f"{chart} path[d^=M]", has_text="plain")).to_have_count(1)


def test_the_buttons_work_by_keyboard_and_explain_a_refusal(visit, daemon):
    page = visit()
    plain, other = row(page, "plain"), row(page, MARKUP)
    plain.get_by_role("button", name="Pin").press("Enter")
    expect(plain.get_by_role("button", name="Unpin", disabled=False)).to_be_focused()
    assert daemon.model("plain").pinned
    other.get_by_role("button", name="Pin").press("Enter")
    expect(other.get_by_role("alert")).to_contain_text("budget")

    plain.get_by_role("button", name="Unpin").press("Space")
    expect(plain.get_by_role("button", name="Unload")).to_be_enabled()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(plain.locator("[data-tier=device]")).to_have_count(0)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(plain.locator("[data-tier=file]")).to_have_count(0)


def test_the_chat_shows_reasoning_and_errors_and_can_be_stopped(visit):
    page = visit()
    asked = []
    page.route("**/chat/completions", lambda route: asked.append(route))

    def ask(text):
        turn, count = say(page, text), len(asked)
        while len(asked) == count:
            page.evaluate("0")  # lets the handler run
        return turn

    turn = ask("One")
    asked[-1].fulfill(body=events({"reasoning_content": MARKUP}, {"content": MARKUP}, finish="stop"))
    expect(turn.locator(".facts")).to_contain_text(re.compile(r"\s2.0\stok/s.*paging\s12\sms.*4\sof\s9"))
    expect(turn.locator("details p")).to_have_text(MARKUP)

    turn = ask("Two")
    with page.expect_event("requestfailed"):
        page.keyboard.press("Escape")
    expect(turn).to_contain_text("Stopped.")
    expect(page.locator("#prompt")).to_have_value("Two")

    turn = ask("Three")
    asked[-1].fulfill(body=events({"content": "Half"}) + 'data: {"error": {"message": "It broke."}}\n\n')
    expect(turn.get_by_role("alert")).to_have_text("It broke.")
    turn = ask("Four")
    asked[-1].fulfill(body=events({"content": "Cut"}))
    expect(turn.get_by_role("alert")).to_contain_text("went away")
    sent = [message["content"] for message in json.loads(asked[-1].request.post_data)["messages"]]
    assert sent == ["One", MARKUP, "Three", "Half", "Four"]


def test_a_hidden_tab_asks_nothing_and_a_lost_daemon_is_waited_for(visit):
    page = visit(status([]))
    expect(page.get_by_text("No models yet")).to_be_visible()
    # Headless Chromium never hides a tab.
    page.evaluate("""() => {
        const real = fetch;
        Object.assign(window, { calls: 0, fetch: (...given) => (calls++, real(...given)) });
        Object.defineProperty(document, "hidden", { value: true, writable: true });
    }""")
    page.clock.run_for(60_000)
    page.clock.run_for(60_000)
    assert page.evaluate("calls") == 0

    page.route("**/status?*", lambda route: route.abort(), times=1)
    page.evaluate("document.hidden = false; document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.get_by_role("alert")).to_contain_text("doesn't answer")
    expect(page.locator("#connection")).to_have_text("Live")


def test_two_devices_fit_a_phone_in_both_themes(visit):
    page = visit(eventful(), width=320)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    bar = page.get_by_role("img", name="split 60 MiB, KV 40 MiB, Scratch 1 MiB, Free 899 MiB")
    free = bar.locator("[data-kind=free]").bounding_box()["width"]
    assert free / bar.bounding_box()["width"] == pytest.approx(0.899, abs=0.02)
    split = row(page, "split")
    assert tiers(split.locator(".share", has_text="1: Chip Y").locator("i"))[:3] == [
        "device",
        "device",
        "host",
    ]
    for text in ("1 running", "2 queued", "42.1 tok/s", "Read 1,024 of 4,096 tokens"):
        expect(split).to_contain_text(text)
    for text in ("the budget has shrunk", "\\x1b[2J\\u202e模型.gguf was rejected", "after a restart"):
        expect(page.get_by_text(text)).to_be_visible()

    def brightness():
        return int(
            re.search(r"\d+", page.evaluate("getComputedStyle(document.documentElement).background"))[0]
        )

    assert brightness() < 50
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    assert brightness() > 200


def test_the_chat_offers_no_model_that_only_embeds(visit):
    page = visit(status([model("encoder", embeds=True), model("talker")], aliases=[Alias("e", "encoder")]))
    expect(page.locator("#chat-model option")).to_have_text(["talker"])


def test_of_200_models_those_in_use_are_shown_and_the_rest_can_be_found(visit):
    page = visit(crowded())
    expect(page.locator(".model")).to_have_count(30)
    page.get_by_role("button", name="Show all 200").click()
    expect(page.locator(".model")).to_have_count(200)
    page.get_by_label("Filter").fill("EL-199 ")
    expect(page.locator(".model h3")).to_have_text(["model-199"])


def test_every_node_is_shown_and_a_replica_adds_no_layers(visit):
    page = visit(clustered())
    expect(page.locator("#nodes-up")).to_have_text("2 of 3 up")
    expect(page.locator("#nodes li")).to_contain_text(["cache 30 MiB of 900 MiB", MARKUP, "refused"])
    expect(page.locator("#nodes .notice").last).to_contain_text("Node old has NexaMux")
    expect(row(page, "busy")).to_contain_text("2 replicas")
    expect(row(page, "busy").locator(".cells i")).to_have_count(3)
