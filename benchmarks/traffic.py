"""Replays the same chats with several models against Ollama, then against NexaMux with equal room.

    python -m benchmarks.traffic --chart docs/traffic.svg
    python -m benchmarks.traffic tiny:TQ2_0:1 tiny:TQ2_0:2 tiny:TQ2_0:3 --turns 20 --ollama ~/bin/ollama

Needs Ollama, such as conda-forge's `ollama`, and for the chart `pip install matplotlib`.

Traffic. Each model has one conversation: a long opening, then short turns. The conversations alternate,
one request at a time, so every request is a switch. The percentiles count the openings too, which no
cache can help; with fewer than 100 requests, p99 is the slowest. Last, a new conversation opens with
1,900 tokens, another model answers a short question, and the conversation's next turn is timed.

Equal terms. The servers run one after the other, on the CPU, with the same files, threads, context length
and float16 KV, and neither guesses tokens. Each has loaded every model once before the clock starts.
The run fails unless both count the same tokens in every prompt and every reply.

Equal room. Ollama holds one model at a time. The room is what its `/api/ps` reports for the largest:
weights, KV and compute graph. For Llama files in TQ2_0 that report leaves the weights out, so the room is
at least the file and one context's KV. NexaMux's `--budget` and `--host-budget` sum to the room, and the
host's part is the KV of the conversations that wait. Neither side is charged for its process or for the
page cache.

Ollama 0.24 gives flat logits for Qwen3 files in TQ2_0, as if every weight were zero. The run says so when
it happens. Llama files in TQ2_0, and Qwen3 files in Q8_0, are computed properly.

The exit status is 1 if a target is missed.
"""

import argparse
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from math import ceil
from pathlib import Path
from random import Random

from benchmarks.conversations import MARKUP_TOKENS, Connect, Served, Turn, conversation, serve
from benchmarks.measuring import Table, cached_model
from benchmarks.ollama import running_ollama
from nexamux.backends.linux import physical_cores
from nexamux.models import load_model
from nexamux.sizes import format_bytes
from nexamux.weights.file import ModelFile
from tests.daemon import running_daemon

CONTEXT_STEP = 256


@dataclass(frozen=True)
class Script:
    warm_up: list[Turn]
    traffic: list[Turn]
    resumption: list[Turn]  # only its last turn counts
    context: int
    waiting_tokens: int  # the most that the conversations not being served hold at once


@dataclass(frozen=True)
class Replay:
    traffic: list[Served]
    resumed: Served

    def first_token_seconds(self, percentile: int) -> float:
        waits = sorted(request.first_token_seconds for request in self.traffic)
        return waits[ceil(len(waits) * percentile / 100) - 1]

    def total_seconds(self) -> float:
        return sum(request.seconds for request in self.traffic)

    def prompt_tokens(self) -> list[int]:
        return [request.prompt_tokens for request in (*self.traffic, self.resumed)]


def write_script(models: list[str], options: argparse.Namespace) -> Script:
    rng = Random(0)

    def chat(model: str, opening: int, turns: int) -> list[Turn]:
        return list(islice(conversation(rng, model, opening, options.question, options.reply), turns))

    def whole_steps(tokens: int) -> int:
        return ceil(tokens / CONTEXT_STEP) * CONTEXT_STEP

    chats = [chat(model, options.opening, options.turns) for model in models]
    opening, next_turn = chat(models[0], options.resumed, 2)
    turn_tokens = options.question + options.reply + 2 * MARKUP_TOKENS
    chat_tokens = whole_steps(options.opening + options.turns * turn_tokens)
    resumed_tokens = whole_steps(options.resumed + 2 * turn_tokens)
    return Script(
        warm_up=[turn for model in models for turn in chat(model, 0, 1)],
        traffic=[turn for one_round in zip(*chats, strict=True) for turn in one_round],
        resumption=[opening, *chat(models[1], 0, 1), next_turn],
        context=max(chat_tokens, resumed_tokens),
        waiting_tokens=max(chat_tokens * (len(models) - 1), resumed_tokens),
    )


def replay(connect: Connect, script: Script) -> Replay:
    _, traffic, resumption = (
        [serve(connect, turn) for turn in part]
        for part in (script.warm_up, script.traffic, script.resumption)
    )
    return Replay(traffic, resumption[-1])


def replay_on_ollama(
    program: str, models: Mapping[str, Path], script: Script, threads: int
) -> tuple[str, int, Replay]:
    """Also gives its name, with its version, and the room that it takes."""
    with running_ollama(program, models, script.context, threads) as ollama:
        room_bytes = 0
        for name, path in models.items():
            if not ollama.reads_weights(name):
                print(f"Ollama gives {name} flat logits: it is not computing with the real weights.")
            least_bytes = path.stat().st_size + kv_bytes(path, script.context)
            room_bytes = max(room_bytes, ollama.loaded_bytes(), least_bytes)
        return f"Ollama {ollama.version()}", room_bytes, replay(ollama.connect, script)


def replay_on_nexamux(
    models: Mapping[str, Path], script: Script, threads: int, budget_bytes: int, host_bytes: int
) -> Replay:
    flags = [flag for path in models.values() for flag in ("--models", str(path))]
    flags += ["--backend", "cpu", "--threads", str(threads), "--context", str(script.context)]
    flags += ["--budget", f"{budget_bytes}B", "--host-budget", f"{host_bytes}B", "--no-speculate"]
    with running_daemon(*flags) as daemon:
        return replay(daemon.connect, script)


def kv_bytes(path: Path, tokens: int) -> int:
    with closing(ModelFile(path)) as file:
        program = load_model(file).program
        return program.bytes_read(tokens) - program.bytes_read(0)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=["1.7b-llama:TQ2_0:1", "1.7b-llama:TQ2_0:2"], help="with ChatML"
    )
    parser.add_argument("--ollama", default="ollama", metavar="PATH")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="an .svg or .png file to write")
    parser.add_argument("--threads", type=int, default=len(physical_cores()))
    parser.add_argument("--turns", type=int, default=8, help="in each conversation")
    parser.add_argument("--opening", type=int, default=400, help="tokens in a conversation's first prompt")
    parser.add_argument("--question", type=int, default=40, help="tokens that the user adds each turn")
    parser.add_argument("--reply", type=int, default=16, help="tokens; Ollama cuts off a long run of repeats")
    parser.add_argument("--resumed", type=int, default=1900, help="tokens in the last, long conversation")
    parser.add_argument("--host-share", type=float, help="the host's part of the room, such as 0.25")
    options = parser.parse_args()
    if len(set(options.models)) < 2:
        parser.error("a switch takes at least two different models")
    if not shutil.which(options.ollama):
        parser.error(f"{options.ollama} is not a program; install Ollama, or name it with --ollama")
    if options.chart and not find_spec("matplotlib"):
        parser.error("--chart needs `pip install matplotlib`")
    return options


def main() -> None:
    options = parse_options()
    models = {path.stem: path for path in map(cached_model, options.models)}
    script = write_script(list(models), options)
    peer, room_bytes, theirs = replay_on_ollama(options.ollama, models, script, options.threads)
    if options.host_share is None:
        host_bytes = max(kv_bytes(path, script.waiting_tokens) for path in models.values())
    else:
        host_bytes = int(room_bytes * options.host_share)
    ours = replay_on_nexamux(models, script, options.threads, room_bytes - host_bytes, host_bytes)
    if (lengths := ours.prompt_tokens()) != theirs.prompt_tokens():
        raise RuntimeError(f"The prompts differ in length: {lengths} against {theirs.prompt_tokens()}.")

    title = (
        f"{len(models)} models take turns in {format_bytes(room_bytes)}, the room that Ollama needs for one"
    )
    print(f"{title}. NexaMux has {format_bytes(host_bytes)} of it as --host-budget.")
    print(f"{len(ours.traffic)} prompts of {lengths[0]} to {lengths[-2]} tokens. Times are {peer} / NexaMux.")
    sides = (theirs, ours)
    rows = [
        ("First token, p50", [side.first_token_seconds(50) for side in sides], 1),
        ("First token, p99", [side.first_token_seconds(99) for side in sides], 10),
        ("Total time", [side.total_seconds() for side in sides], 5),
        (f"Resuming {options.resumed:,} tokens", [side.resumed.first_token_seconds for side in sides], 100),
    ]
    table = Table(options.threads)
    for name, (slow, fast), target in rows:
        table.row(
            name, f"{slow:.3f} / {fast:.3f} s = {slow / fast:.1f}x", f"{target}x", slow >= fast * target
        )
    if options.chart:
        from benchmarks.traffic_chart import draw  # only the chart needs matplotlib

        figures = {name: seconds for name, seconds, _ in rows}
        draw(options.chart, title, {peer: theirs.traffic, "NexaMux": ours.traffic}, figures)
    raise SystemExit(bool(table.missed))


if __name__ == "__main__":
    main()
