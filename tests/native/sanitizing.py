"""A pytest plugin that swaps in native code built with ASan and UBSan. `test_sanitizers.py` starts it.

ASan guards only the heap and the stack, while weights, scratch and KV are mappings. So all of those are
poisoned here, but for the bytes that a step is entitled to.
"""

import ctypes
import importlib.util
import os
import sys
from mmap import PAGESIZE

_spec = importlib.util.spec_from_file_location("nexamux._native", os.environ["SANITIZED_NATIVE"])
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)

from nexamux.backends import linux  # noqa: E402
from nexamux.backends.cpu import device, scratch  # noqa: E402
from nexamux.backends.cpu.kernels import ffi  # noqa: E402
from nexamux.backends.program import Store  # noqa: E402
from nexamux.sizes import round_up  # noqa: E402

_runtime = ctypes.CDLL(None)
poison, unpoison = _runtime["__asan_poison_memory_region"], _runtime["__asan_unpoison_memory_region"]
poison.argtypes = unpoison.argtypes = ctypes.c_size_t, ctypes.c_size_t


def address(memory):
    return int(ffi.cast("uintptr_t", memory if isinstance(memory, ffi.CData) else ffi.from_buffer(memory)))


class GuardedRunner(device.CPURunner):
    def __init__(self, owner, program, file):
        super().__init__(owner, program, file)
        self.plan = scratch.plan_scratch(owner.kernels, program, owner.budget_bytes)
        self.weights = address(self._mapping.start), round_up(file.end, PAGESIZE)
        poison(*self.weights)
        for unit in range(program.expert_units(program.layers - 1).stop):
            for tensor in program.tensors_of(unit):
                unpoison(self.weights[0] + tensor.offset, tensor.nbytes)

    def new_kv_block(self, store=Store.KV):
        used = self._program.block_bytes(store)
        memory = linux.anonymous_memory(2 * used + PAGESIZE)
        poison(address(memory) + used, len(memory) - used)
        return self.restore_kv_block(memory)

    def free_kv_block(self, block):
        unpoison(block, len(self._kv_blocks[block]))
        super().free_kv_block(block)

    def begin(self, step):
        start, plan = address(self._device.scratch), self.plan
        poison(start, min(plan.size + PAGESIZE, len(self._device.scratch)))
        unpoison(start + plan.workspace, plan.size - plan.workspace)
        for buffer, offset in plan.buffers.items():
            for row in range(len(step.output_rows if buffer.per_output else step.hidden)):
                unpoison(start + offset + 4 * row * scratch.stride(buffer), 4 * round_up(buffer.width, 16))
        super().begin(step)

    def finish(self):
        unpoison(address(self._device.scratch), min(self.plan.size + PAGESIZE, len(self._device.scratch)))
        return super().finish()

    def close(self):
        unpoison(*self.weights)
        super().close()


device.CPURunner = GuardedRunner
linux.physical_cores = lambda: linux.allowed_cpus()[:1]  # TSan covers the threads
scratch.PAGESIZE = 64  # so that no slack follows the workspace
