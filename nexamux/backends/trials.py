"""What the trials of a device share: random matrices to run, and a place on disk for the outcome."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import platformdirs
from numpy.typing import NDArray

from nexamux import __version__
from nexamux.backends.device import Costs, Device, Run, Runner
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Store
from nexamux.errors import DeviceError
from nexamux.weights.file import ModelFile
from nexamux.weights.header import stored_bytes
from nexamux.weights.tensor import Tensor, TensorType

MATRIX_TYPE = TensorType.Q2_0

_STOCK_BLOCKS = 1024


class Stock(NamedTuple):
    """Blocks of a model's matrix, to make others of: NexaMux reads more types than it can pack."""

    type: TensorType
    blocks: NDArray[np.uint8]

    @classmethod
    def of(cls, file: ModelFile, matrix: Tensor) -> Self:
        size = matrix.type.block_bytes
        data = file.read(matrix.offset, min(matrix.nbytes, _STOCK_BLOCKS * size))
        return cls(matrix.type, np.frombuffer(data, np.uint8).reshape(-1, size))

    def matrix(self, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.uint8]:
        nbytes = stored_bytes(self.type, shape)
        return rng.choice(self.blocks, nbytes // self.type.block_bytes + 1).ravel()[:nbytes]


def identity_of(device: Device) -> tuple[str, ...]:
    return device.backend, device.name, getattr(device, "driver_version", "")


def outcome_path(trial: str, *conditions: object) -> Path:
    """Other conditions, or another version of NexaMux, have another."""
    name = blake2b(repr((__version__, *conditions)).encode(), digest_size=8).hexdigest()
    return platformdirs.user_cache_path("nexamux") / trial / f"{name}.json"


def keep_outcome(path: Path, outcome: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(outcome)


@contextmanager
def random_weights(
    shapes: Mapping[str, tuple[int, ...]], negative_floats: Collection[str] = (), stock: Stock | None = None
) -> Iterator[ModelFile]:
    """Matrices are quantized and vectors near 1, but for those named, which are floats from -1 to 0."""
    # The writer is slow to import, and a daemon whose answers are on disk has no need of it.
    from nexamux.weights.noise import quick_matrix
    from nexamux.weights.writer import PendingTensor, write_gguf

    rng = np.random.default_rng(0)

    def tensor(name: str, shape: tuple[int, ...]) -> PendingTensor:
        if name in negative_floats:
            return PendingTensor.of_floats(name, -rng.random(shape))
        if len(shape) == 1:
            return PendingTensor.of_floats(name, rng.uniform(0.5, 1.5, shape))
        if stock:
            return PendingTensor(name, stock.type, shape, partial(stock.matrix, shape, rng))
        return PendingTensor(
            name, MATRIX_TYPE, shape, partial(quick_matrix, MATRIX_TYPE, shape[0], shape[1], rng)
        )

    tensors = [tensor(name, shape) for name, shape in shapes.items()]
    with ExitStack() as cleanup:
        try:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nexamux-")))
            write_gguf(folder / "trial.gguf", {"general.architecture": "trial"}, tensors)
        except OSError as error:
            raise DeviceError(f"A file to try the device with can't be written: {error.strerror}.") from error
        yield cleanup.enter_context(closing(ModelFile(folder / "trial.gguf")))


class Blocks:
    """What one sequence keeps, for those who drive a runner with no engine."""

    def __init__(self, runner: Runner, costs: Costs) -> None:
        self._runner = runner
        self._blocks: list[list[int]] = [[] for _ in Store]
        self._stores = [store for store in Store if costs.block_bytes(store)]

    def run(self, position: int, count: int, generated: bool, candidates: int = 0) -> Run:
        """With the last token's logits."""
        for store in self._stores:
            blocks, tokens = self._blocks[store], 1 if store is Store.STATE else position + count
            while len(blocks) * KV_BLOCK_TOKENS < tokens:
                blocks.append(self._runner.new_kv_block(store))
        kv, window, states = self._blocks
        state = states[0] if states else 0
        return Run(position, count, kv, generated, 1, candidates, window, state, state)

    def close(self) -> None:
        for blocks in self._blocks:
            while blocks:
                self._runner.free_kv_block(blocks.pop())


def all_units(program: Program) -> range:
    """Experts included."""
    return range(program.expert_units(program.layers - 1).stop)


@contextmanager
def paged_in(device: Device, program: Program, file: ModelFile) -> Iterator[Runner]:
    """For a device that has no model yet."""
    costs = device.costs(program, device.budget_bytes)
    if costs.scratch_bytes + sum(costs.unit_bytes) > device.budget_bytes:
        raise DeviceError(f"The budget of {device.name} is too small to try it in.")
    with ExitStack() as cleanup:
        device.resize_scratch(costs.scratch_bytes)
        cleanup.callback(device.resize_scratch, 0)
        cleanup.callback(device.trim)
        runner = cleanup.enter_context(closing(device.open(program, file)))
        for unit in all_units(program):
            runner.page_in(unit)
            cleanup.callback(_evict, runner, unit)
        yield runner


def _evict(runner: Runner, unit: int) -> None:
    with suppress(KeyError):  # it failed to come back while its upload was being timed
        runner.evict(unit)
