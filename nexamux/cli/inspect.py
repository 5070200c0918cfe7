"""`nexamux inspect`."""

from collections.abc import Iterator

from nexamux.backends.device import Costs
from nexamux.backends.ops import Rotate
from nexamux.backends.program import KV_BLOCK_TOKENS, Program
from nexamux.backends.select import open_device
from nexamux.cli import defaults
from nexamux.cli.library import Folders, format_count, locate, opened, weights_by_type
from nexamux.cli.terminal import printable
from nexamux.memory.fit import held_window, most_window_blocks, smallest_budget
from nexamux.sizes import format_bytes

_USUAL_TOKENS = 4096


def inspect(model: str, /, *, models: Folders = (), backend: defaults.Backend = "auto") -> None:
    """Show what a model is, and the budgets that it needs. Needs no daemon.

    Parameters
    ----------
    model
        A GGUF file, or a name that `nexamux list` shows.
    backend
        As for nexamuxd.
    """
    entry = locate(model, models)
    device = open_device(backend, None, 1)
    with opened(device, entry) as (_, loaded):
        file, program, context = loaded.file, loaded.program, loaded.context_limit
        types = weights_by_type(file)
        weights = sum(count for _, count in types)
        shares = ", ".join(f"{name} {count / weights:.0%}" for name, count in types if count >= weights / 200)
        parts = f" in {len(file.parts)} parts" if len(file.parts) > 1 else ""
        splitting = file.get("tokenizer.ggml.pre", str, file.get("tokenizer.ggml.model", str))
        costs = device.costs(program, device.budget_bytes)
        facts = {
            "Name": entry.name,
            "File": f"{file.path}, {format_bytes(file.size)}{parts}",
            "Architecture": ", ".join([file.get("general.architecture", str), *_traits(program)]),
            "Weights": f"{format_count(weights)}: {shares}",
            "Context": f"{context:,} tokens",
            "Vocabulary": f"{loaded.vocabulary:,} tokens, {splitting}",
            "Chat template": "yes" if file.get("tokenizer.chat_template", str, "") else "none",
            **(
                {"Embedding": f"{loaded.dimensions:,} dimensions, {loaded.pooling.name} pooling"}
                if loaded.pooling
                else {}
            ),
            "Back end": device.backend if device.backend == "cpu" else f"{device.backend}, {device.name}",
            **_kept(program, costs),
        }
        lengths = sorted({min(tokens, context) for tokens in (KV_BLOCK_TOKENS, _USUAL_TOKENS, context)})
        resident = sum(costs.unit_bytes)
        resident += sum(size * len(program.expert_units(n)) for n, size in enumerate(costs.expert_bytes))
        for label, kept in (("Smallest budget", 0), ("With no paging", resident)):
            budgets = {n: smallest_budget(device, program, n, kept, pinned=bool(kept)) for n in lengths}
            facts[label] = "; ".join(f"{format_bytes(b, True)} for {n:,} tokens" for n, b in budgets.items())
    for label, value in facts.items():
        print(printable(f"{label:<17}{value}"))


def _traits(program: Program) -> Iterator[str]:
    yield f"{program.layers} layers"
    if experts := next(filter(None, (unit.experts for unit in program.units)), None):
        yield f"{experts.used} of {experts.count} experts"
    if any(isinstance(op, Rotate) for op in program.ops):
        yield "Hadamard-rotated"


def _kept(program: Program, costs: Costs) -> dict[str, str]:
    """What a sequence holds."""
    window, facts = held_window(program), {}
    if costs.kv_block_bytes:
        facts["KV"] = f"{format_bytes(costs.kv_block_bytes * 1024 // KV_BLOCK_TOKENS)} for 1,024 tokens"
    if window:
        held = format_bytes(costs.window_block_bytes * most_window_blocks(window))
        facts["Windowed KV"] = f"{held} for the last {window:,} tokens"
    if costs.state_bytes:
        facts["Recurrent state"] = f"{format_bytes(costs.state_bytes)}, at any length"
    return facts
