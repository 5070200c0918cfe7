"""The CPU as a device. Its budget bounds the resident set: mapped weights, KV blocks and scratch."""

from collections.abc import Sequence
from mmap import PAGESIZE, mmap
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import cached
from numpy.typing import NDArray

from nexamux.backends import linux
from nexamux.backends.cpu.binding import Binding
from nexamux.backends.cpu.kernels import CData, ffi, kernels_for, lib
from nexamux.backends.cpu.mapping import Mapping, extents
from nexamux.backends.cpu.pool import Pool
from nexamux.backends.cpu.scratch import MOST_BYTES, plan_scratch, stride
from nexamux.backends.device import Costs, Step
from nexamux.backends.ops import Buffer, Experts
from nexamux.backends.program import Program, Store
from nexamux.errors import DeviceError, ModelError
from nexamux.sizes import round_up
from nexamux.weights.file import ModelFile


class CPUDevice:
    backend = "cpu"
    notice: str | None = None

    def __init__(self, budget_bytes: int, cores: Sequence[int], isa: str) -> None:
        self.name = f"CPU ({isa}, {len(cores)} thread{'s' * (len(cores) > 1)})"
        self.budget_bytes = budget_bytes
        self.kernels = kernels_for(isa)
        self.pool = Pool(cores)
        # Only addresses until it is touched. It never moves, so bound programs stay valid.
        self.scratch = linux.anonymous_memory(round_up(min(budget_bytes, MOST_BYTES) + 1, PAGESIZE))

    def costs(self, program: Program, budget_bytes: int) -> Costs:
        scratch = plan_scratch(self.kernels, program, budget_bytes)
        experts = tuple(_expert_bytes(unit.experts) for unit in program.units[: program.layers])
        return Costs(
            unit_bytes=_unit_bytes(program),
            kv_block_bytes=_block_bytes(program, Store.KV),
            window_block_bytes=_block_bytes(program, Store.WINDOW),
            state_bytes=_block_bytes(program, Store.STATE),
            expert_bytes=experts if any(experts) else (),
            scratch_bytes=scratch.size,
            step_tokens=scratch.step_tokens,
            step_outputs=scratch.step_outputs,
        )

    def adopt_thread(self) -> None:
        linux.pin_thread(self.pool.cores[0])

    def resize_scratch(self, scratch_bytes: int) -> None:
        if (kept := scratch_bytes - scratch_bytes % PAGESIZE) < len(self.scratch):
            linux.release_from(self.scratch, kept)

    def trim(self) -> None:
        """Nothing to do: memory goes back as it is freed."""

    def regrow(self) -> int:
        return self.budget_bytes

    def open(self, program: Program, file: ModelFile) -> "CPURunner":
        return CPURunner(self, program, file)

    def close(self) -> None:
        self.pool.close()


@cached(WeakKeyDictionary(), key=lambda program: program)
def _unit_bytes(program: Program) -> tuple[int, ...]:
    """The same at any budget, and the search for the smallest asks at dozens."""
    return tuple(sum(stop - start for start, stop in extents(unit.tensors())) for unit in program.units)


def _block_bytes(program: Program, store: Store) -> int:
    return round_up(program.block_bytes(store), PAGESIZE)


def _expert_bytes(op: Experts | None) -> int:
    """Wherever in a page its matrices begin."""
    return sum(round_up(matrix.nbytes, PAGESIZE) + PAGESIZE for matrix in op.matrices(0)) if op else 0


class CPURunner:
    def __init__(self, device: CPUDevice, program: Program, file: ModelFile) -> None:
        self._device = device
        self._program = program
        scratch = plan_scratch(device.kernels, program, device.budget_bytes)
        if scratch.size > len(device.scratch):
            raise ModelError("Its layers are too wide for the scratch memory.")

        def rows_of(buffer: Buffer) -> NDArray[np.float32]:
            rows = scratch.step_outputs if buffer.per_output else scratch.step_tokens
            padded = np.ndarray((rows, stride(buffer)), np.float32, device.scratch, scratch.buffers[buffer])
            return padded[:, : buffer.width]

        self._hidden, self._logits = rows_of(program.hidden), rows_of(program.logits)
        self._mapping = Mapping(program, file, device.pool)
        scratch_start = ffi.from_buffer("uint8_t[]", device.scratch)
        self._binding = Binding(program, self._mapping.start, scratch, scratch_start)
        self._step = ffi.new(
            "nx_step *", {"workspace": scratch_start + scratch.workspace, "rope_pairs": program.rope_pairs}
        )
        self._block_bytes = [_block_bytes(program, store) for store in Store]
        self._step_arrays: list[CData] = []  # kept alive while the step points to them
        self._kv_blocks: dict[int, mmap] = {}  # by address, which is the handle

    def page_in(self, unit: int) -> None:
        self._mapping.page_in(unit)

    def evict(self, unit: int) -> None:
        self._mapping.evict(unit)

    def new_kv_block(self, store: Store = Store.KV) -> int:
        try:
            memory = linux.anonymous_memory(self._block_bytes[store], populate=True)
        except OSError as error:
            raise DeviceError(f"The system gave no memory for a KV block: {error.strerror}.") from error
        return self.restore_kv_block(memory)

    def free_kv_block(self, block: int) -> None:
        self._kv_blocks.pop(block).close()

    def spill_kv_block(self, block: int) -> object:
        return self._kv_blocks.pop(block)

    def restore_kv_block(self, spilled: object) -> int:
        memory = cast(mmap, spilled)
        address = int(ffi.cast("uintptr_t", ffi.from_buffer(memory)))
        self._kv_blocks[address] = memory
        return address

    def begin(self, step: Step) -> None:
        self._step_arrays, runs, sequences = [], [], []
        tokens = generated = 0
        for run in step.runs:
            blocks = self._table(run.kv_blocks), self._table(run.window_blocks)
            if self._block_bytes[Store.STATE]:
                states = run.state if run.position else 0, run.next_state
                sequences.append((tokens, run.count, *(ffi.cast("uint8_t *", state) for state in states)))
            if run.generated:
                runs += [(tokens + i, 1, run.position + i, *blocks) for i in range(run.count)]
                generated += run.count
            else:
                runs.append((tokens, run.count, run.position, *blocks))
            tokens += run.count
        output_rows = step.output_rows
        native = self._step
        native.tokens, native.generated = tokens, generated
        native.outputs, native.run_count = len(output_rows), len(runs)
        native.runs = self._kept(ffi.new("nx_run[]", runs))
        native.output_rows = self._kept(ffi.new("int32_t[]", output_rows))
        native.rope = self._kept(ffi.from_buffer("float[]", self._program.rope_table(step.positions)))
        if sequences:
            native.sequence_count = len(sequences)
            native.sequences = self._kept(ffi.new("nx_sequence[]", sequences))
        self._hidden[:tokens] = step.hidden

    def run(self, first_unit: int, stop_unit: int) -> None:
        self._run_ops(self._binding.first_op[first_unit], self._binding.first_op[stop_unit])

    def route(self, layer: int) -> NDArray[np.int32]:
        self._run_ops(self._binding.first_op[layer], self._binding.experts_op[layer])
        count = len(self._program.expert_units(layer))
        return np.frombuffer(ffi.buffer(self._step.workspace, 4 * count), np.int32).copy()

    def run_experts(self, layer: int, experts: Sequence[int]) -> None:
        wanted = ffi.new("bool[]", len(self._program.expert_units(layer)))
        for expert in experts:
            wanted[expert] = True
        at = self._binding.experts_op[layer]
        self._run_ops(at, at + 1, wanted)

    def mix(self, layer: int) -> None:
        self._run_ops(self._binding.experts_op[layer] + 1, self._binding.first_op[layer + 1])

    def finish(self) -> NDArray[np.float32]:
        if self._mapping.faulted:
            raise ModelError("Its file was cut short, or could not be read, while in use.")
        return self._logits[: self._step.outputs if self._program.logits.per_output else self._step.tokens]

    def close(self) -> None:
        self._mapping.close()

    def _run_ops(self, first: int, stop: int, experts: CData = ffi.NULL) -> None:
        device, self._step.experts = self._device, experts
        lib.nx_run_ops(
            device.kernels, device.pool.handle, self._step, self._binding.ops + first, stop - first
        )

    def _table(self, blocks: Sequence[int]) -> CData:
        return ffi.cast("uint8_t **", self._kept(ffi.new("intptr_t[]", list(blocks)))) if blocks else ffi.NULL

    def _kept(self, array: CData) -> CData:
        self._step_arrays.append(array)
        return array
