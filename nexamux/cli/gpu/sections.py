"""The report's measurements. Each section opens the device for itself, and yields findings as it has them."""

import os
import random
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from math import inf
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.opencl.device import OpenCLDevice
from nexamux.backends.opencl.discovery import Found, find_devices
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.probe import best_seconds
from nexamux.backends.select import open_device
from nexamux.cli.bench import token_waits
from nexamux.cli.gpu.driving import Driven, driven, kernel_times, recorded_launches
from nexamux.cli.gpu.figures import Failure, Figure, Finding, Target
from nexamux.cli.gpu.limits import measure_limits
from nexamux.cli.gpu.models import FAMILIES, TINY, Subject
from nexamux.engine.engine import Engine
from nexamux.engine.model import Model
from nexamux.errors import NexaMuxError
from nexamux.models import load_model
from nexamux.sizes import MIB, format_bytes
from nexamux.weights.file import ModelFile
from nexamux.weights.pack import CODE_SOURCED, FLOAT_SOURCED

H100_TARGETS = {
    "decode_8B": Target(430),
    "decode_1.7B": Target(700),
    "output_kernel": Target(70),
    "prefill_8B": Target(2500),
    "paging": Target(85),
    "first_token": Target(100, at_most=True),
}
BOUND = Target(1.3, at_most=True)
# On the 1.7B shape, int8 rounding alone gives 0.0003, and the logits of another token 0.12.
AGREEMENT = Target(0.005, at_most=True)
_ROUNDS = 3
_SHORT_PROMPT = 16
_STAGING_SECONDS = 5  # for one unit


@dataclass
class Job:
    device: int  # in `find_devices`
    budget_bytes: int
    subjects: dict[str, Subject]
    tiny: bool
    figures: dict[str, float] = field(default_factory=dict)  # of the sections so far

    @property
    def found(self) -> Found:
        return find_devices()[self.device]

    @property
    def is_h100(self) -> bool:
        return "H100" in self.found.name and not self.tiny

    @property
    def long_prompt(self) -> int:
        return 40 if self.tiny else 512

    def figure(self, subject: Subject, name: str, label: str, value: float, unit: str, note: str) -> Figure:
        target = H100_TARGETS.get(name) if self.is_h100 and subject.whole else None
        return Figure(name, label, value, unit, target, note)

    def earlier(self, name: str) -> float:
        if name not in self.figures:
            raise NexaMuxError("The rest needs the device's limits, which were not measured.")
        return self.figures[name]

    @contextmanager
    def driving(self, subject: Subject, profiling: bool = False) -> Iterator[tuple[OpenCLDevice, Driven]]:
        device = OpenCLDevice(self.found, self.budget_bytes, profiling)
        with closing(device), driven(device, subject.written()) as model:
            yield device, model

    @contextmanager
    def serving(self, *paths: Path, budget_bytes: int = 0) -> Iterator[tuple[Engine, list[Model]]]:
        host_bytes = 2 * sum(path.stat().st_size for path in paths)  # more than will be used
        device = OpenCLDevice(self.found, budget_bytes or self.budget_bytes)
        with Engine(device, paths, speculate=False, host_budget=host_bytes) as engine:
            engine.catalog.refresh()
            if rejected := engine.catalog.rejected:
                raise NexaMuxError(rejected[0].reason)
            yield engine, engine.catalog.models


def limits(job: Job) -> Iterator[Finding]:
    handle = job.found.handle
    most = min(4 * MIB if job.tiny else 1024 * MIB, job.budget_bytes // 3, handle.max_mem_alloc_size)
    best = measure_limits(handle, 1 << (most.bit_length() - 1))
    yield Figure("copy", "Copy bandwidth", best.copy_bytes_per_second / 1e9, "GB/s", note="read and written")
    yield Figure("pinned_copy", "Pinned-copy rate", best.pinned_bytes_per_second / 1e9, "GB/s")
    note = f"in a row; {best.round_trip_seconds * 1e6:.1f} us alone, with its wait"
    yield Figure("launch", "Launch cost", best.launch_seconds * 1e6, "us", note=note)


def agreement(name: str, job: Job) -> Iterator[Finding]:
    subject = job.subjects[name]
    with job.driving(subject) as (device, model):
        model.load()
        resident = _logits(model)
        divergence = _divergence(_cpu_logits(subject), resident)
        label, note = (
            f"Agreement with the CPU, {subject.label}",
            f"mean KL; {device.kernels.dot_path} dot products",
        )
        yield Figure(f"agreement_{name}", label, divergence, "", AGREEMENT, note)
        # A race between copies and kernels can show only on a real device.
        model.unload()
        passes = [_logits(model), *([_logits(model)] if model.stage() else [])]
        changed = float(np.count_nonzero(np.array(passes) != resident))
        note = "from the file" + ", then from the pinned tier" * (len(passes) > 1)
        yield Figure(f"streamed_{name}", "Logits that streaming changes", changed, "", Target(0, True), note)


def tensor_types(job: Job) -> Iterator[Finding]:
    like = job.subjects["8B"]
    for kind in [like.type] if job.tiny else [*CODE_SOURCED, *FLOAT_SOURCED]:
        yield _agreement_of_tiny(
            job, Subject(kind.name, TINY, like.path.with_name(f"{kind.name}.gguf"), kind)
        )


def families(job: Job) -> Iterator[Finding]:
    for name, shape in list(FAMILIES.items())[: 1 if job.tiny else None]:
        yield _agreement_of_tiny(job, Subject(name, shape, job.subjects["8B"].path.with_name(f"{name}.gguf")))


def decode(name: str, job: Job) -> Iterator[Finding]:
    subject, tokens = job.subjects[name], 4 if job.tiny else 128
    with job.serving(subject.written()) as (engine, [model]):
        token_waits(engine, model, _SHORT_PROMPT, tokens)
        rounds = [token_waits(engine, model, _SHORT_PROMPT, tokens)[1:] for _ in range(_ROUNDS)]
        counts = []
        for count in (1, 2):
            with recorded_launches() as launched:
                token_waits(engine, model, _SHORT_PROMPT, count)
            counts.append(len(launched))
        nbytes = model.program.bytes_read(_SHORT_PROMPT + tokens // 2)
    seconds, launches = median(map(sum, rounds)) / tokens, counts[1] - counts[0]
    note = f"{nbytes / seconds / 1e9:,.1f} GB/s, {launches} launches a token"
    yield job.figure(subject, f"decode_{name}", f"Decode, {subject.label}", 1 / seconds, "tokens/s", note)
    ideal = nbytes / (job.earlier("copy") * 1e9) + launches * job.earlier("launch") / 1e6
    target = None if job.is_h100 or job.tiny else BOUND
    note = f"{seconds * 1e3:.3g} ms against {ideal * 1e3:.3g}"
    yield Figure(
        f"bound_{name}", "A token / (bytes / bandwidth + launch costs)", seconds / ideal, "x", target, note
    )


def prefill(name: str, job: Job) -> Iterator[Finding]:
    subject, tokens = job.subjects[name], job.long_prompt
    with job.serving(subject.written()) as (engine, [model]):
        _, *seconds = (token_waits(engine, model, tokens, 0)[0] for _ in range(1 + _ROUNDS))
    label = f"Prefill, {subject.label}"
    yield job.figure(
        subject, f"prefill_{name}", label, tokens / median(seconds), "tokens/s", f"{tokens} tokens"
    )


def profile(name: str, job: Job) -> Iterator[Finding]:
    subject = job.subjects[name]
    with job.driving(subject, profiling=True) as (_, model):
        with recorded_launches() as launches:
            model.load()
        for generated in (False, True):
            model.step([1], generated, candidates=1)
        yield from kernel_times(f"{name} page-in", [(kernel, 0, event) for kernel, _, event in launches])
        for step, tokens in (("prefill", job.long_prompt), ("decode", 1)):
            with recorded_launches() as launches:
                model.step(_tokens(tokens), generated=tokens == 1, candidates=1)
            yield from kernel_times(f"{name} {step}", launches)


def output_kernel(job: Job) -> Iterator[Finding]:
    subject, seconds = job.subjects["8B"], []
    with job.driving(subject, profiling=True) as (device, model):
        sizes = ", ".join(f"{name} {size}" for name, size in asdict(device.kernels.sizes).items())
        model.load()
        layers, units = model.program.layers, model.program.units
        for _ in range(2 + _ROUNDS):
            model.begin([1], generated=True)
            model.runner.run(0, layers)  # which also empties the cache of the output matrix
            with recorded_launches() as launches:
                model.runner.run(layers, len(units))
            model.runner.finish()
            seconds.append(sum(kernel.microseconds for kernel in kernel_times("output", launches)) / 1e6)
    rate = sum(tensor.nbytes for unit in units[layers:] for tensor in unit.tensors()) / median(seconds) / 1e9
    label = f"Output matrix, {subject.label}"
    yield Figure("output_rate", label, rate, "GB/s", note=f"{len(launches)} launches; sizes: {sizes}")
    yield job.figure(
        subject, "output_kernel", "Its share of copy bandwidth", 100 * rate / job.earlier("copy"), "%", ""
    )


def paging(job: Job) -> Iterator[Finding]:
    subject = job.subjects["8B"]
    with job.driving(subject) as (device, model):

        def reload() -> None:
            model.unload()
            model.load()
            device.wait()

        gigabytes = model.program.bytes_read(0) / 1e9
        yield Figure("file_paging", "Paging from the page cache", gigabytes / best_seconds(reload), "GB/s")
        if not model.stage():
            return
        rate = gigabytes / best_seconds(reload)
    yield Figure("pinned_paging", "Paging from the pinned tier", rate, "GB/s", note=device.pinning)
    share = 100 * rate / job.earlier("pinned_copy")
    yield job.figure(subject, "paging", "Its share of the pinned-copy rate", share, "%", "")


def first_token(job: Job) -> Iterator[Finding]:
    """Two models take turns in a budget that holds one."""
    subject = job.subjects["8B"]
    twin = subject.path.with_name("twin.gguf")
    os.link(subject.written(), twin)
    seconds, paged, pinned = [], [], True
    with job.serving(subject.path, twin, budget_bytes=_budget_for_one(subject.path)) as (engine, models):
        _, unopened = (token_waits(engine, model, _SHORT_PROMPT, 0)[0] for model in models)
        for model in models * (1 + _ROUNDS):
            pinned = pinned and _becomes_staged(engine, model)
            before = engine.status().devices[0].paged_in_bytes
            seconds.append(token_waits(engine, model, _SHORT_PROMPT, 0)[0])
            paged.append(engine.status().devices[0].paged_in_bytes - before)
    timed = slice(len(models), None)  # until then, the other model was being staged meanwhile
    if min(paged[timed]) < models[0].program.bytes_read(0) / 2:
        raise NexaMuxError("The two models did not push each other out.")
    name, tier = ("first_token", "pinned tier") if pinned else ("first_token_unpinned", "page cache")
    note = f"{subject.label}; {format_bytes(min(paged[timed]))} paged in, {_SHORT_PROMPT} tokens read"
    yield job.figure(subject, name, f"First token from the {tier}", 1e3 * median(seconds[timed]), "ms", note)
    yield Figure(
        "first_use", "First token of a model not yet opened", 1e3 * unopened, "ms", note="from its file"
    )


# The most wanted come first, in case time runs out.
SECTIONS: dict[str, Callable[[Job], Iterator[Finding]]] = {
    "limits": limits,
    "agreement-1.7b": partial(agreement, "1.7B"),
    "decode-1.7b": partial(decode, "1.7B"),
    "decode-8b": partial(decode, "8B"),
    "prefill-8b": partial(prefill, "8B"),
    "agreement-bonsai-2": partial(agreement, "Bonsai-2-2B"),
    "decode-bonsai-2": partial(decode, "Bonsai-2-2B"),
    "output": output_kernel,
    "paging": paging,
    "first-token": first_token,
    "profile-8b": partial(profile, "8B"),
    "profile-1.7b": partial(profile, "1.7B"),
    "prefill-bonsai-2": partial(prefill, "Bonsai-2-2B"),
    "profile-bonsai-2": partial(profile, "Bonsai-2-2B"),
    "agreement-8b": partial(agreement, "8B"),
    "families": families,
    "types": tensor_types,
}


def _agreement_of_tiny(job: Job, subject: Subject) -> Finding:
    label = f"Agreement with the CPU, a tiny {subject.name} model"
    try:
        with job.driving(subject) as (_, model):
            model.load()
            divergence = _divergence(_cpu_logits(subject), _logits(model))
    except NexaMuxError as error:  # as when its kernels don't build
        return Failure(label, str(error))
    return Figure(f"agreement_{subject.name.replace(' ', '_')}", label, divergence, "", AGREEMENT)


def _tokens(count: int) -> list[int]:
    return random.Random(0).choices(range(TINY.vocab), k=count)


def _logits(model: Driven) -> NDArray[np.float32]:
    """Of a prompt that fills more than a block of KV, and of a few tokens after it."""
    model.position, tokens = 0, _tokens(40)
    return np.stack(
        [model.step(tokens[:37]), *(model.step([token], generated=True) for token in tokens[37:])]
    )


def _cpu_logits(subject: Subject) -> NDArray[np.float32]:
    cpu = open_device("cpu", subject.written().stat().st_size + 256 * MIB, None)
    with closing(cpu), driven(cpu, subject.path) as model:
        model.load()
        return _logits(model)


def _divergence(expected: NDArray[np.float32], actual: NDArray[np.float32]) -> float:
    p, q = (
        x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in np.array([expected, actual], np.float64)
    )
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def _budget_for_one(path: Path) -> int:
    with closing(ModelFile(path)) as file:
        program = load_model(file).program

    def holds(sixteenths: int) -> bool:
        costs = Plan(program, budget_bytes := sixteenths * MIB // 16).costs
        needed = costs.scratch_bytes + sum(costs.unit_bytes) + 2 * costs.kv_block_bytes
        return needed <= budget_bytes

    return bisect_left(range(1 << 20), True, key=holds) * MIB // 16


def _becomes_staged(engine: Engine, model: Model) -> bool:
    """Waits for as long as its units keep arriving in the pinned tier."""
    missing, deadline = -1, inf
    while missing and time.monotonic() < deadline:
        tiers = next(status for status in engine.status().models if status.name == model.name).unit_tiers
        if tiers.count("file") != missing:
            missing, deadline = tiers.count("file"), time.monotonic() + _STAGING_SECONDS
        time.sleep(0.01)
    return not missing
