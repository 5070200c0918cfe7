"""Building the kernels for a device: the shared ones at start, the others when a model needs them."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from nexamux.backends.activations import SPAN
from nexamux.backends.opencl.features import Feature, features_of, matrices_of
from nexamux.backends.opencl.geometry import CONSTANTS, LANES, chunk_columns
from nexamux.backends.opencl.tiles import TILE_ROWS, blocks_of
from nexamux.backends.ops import Activation, Attention
from nexamux.backends.program import KV_BLOCK_TOKENS, KV_GROUP_VALUES, KVType, Program
from nexamux.errors import DeviceError
from nexamux.sizes import format_bytes
from nexamux.weights.tensor import TensorType

_LARGEST_GROUP_SIZE = LANES * TILE_ROWS
_LEAST_LOCAL_BYTES = 32 << 10  # as OpenCL 1.2 promises
_DRIVER_LOCAL_BYTES = 256  # kept for the driver's own use, and for a kernel's few fixed words
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086  # PCI vendor ids

log = logging.getLogger(__name__)


class Recipe(NamedTuple):
    """A program, for work-groups of any size."""

    what: str
    files: tuple[str, ...]
    definitions: tuple[tuple[str, int], ...] = ()


SHARED = Recipe("the kernels", ("common", "place", "sums", "norms", "candidates"))
ROTATE = Recipe("the kernels for rotations and narrow matrices", ("common", "sums", "hadamard", "rotate"))
RECURRENT = Recipe("the kernels for recurrent layers", ("common", "hadamard", "convolve", "delta"))
ROUTING = Recipe("the kernels that choose experts", ("common", "pairs", "routing"))


@cache
def linear_recipe(kind: TensorType, dot_path: str) -> Recipe:
    blocks = blocks_of(kind)
    definitions = {
        f"DOT_{dot_path}": 1,
        f"TYPE_{kind.name}": 1,
        "BLOCK_BYTES": blocks.nbytes,
        "BLOCK_COLUMNS": blocks.columns,
        "GROUP_COLUMNS": blocks.group_columns,
        "CHUNK_COLUMNS": chunk_columns(kind),
    }
    files = ("common", "dot", "unpack", "source", "product", "decode", "prefill", "linear")
    return Recipe(f"the kernels for {kind.name} weights", files, tuple(definitions.items()))


@cache
def experts_recipe(kind: TensorType, dot_path: str) -> Recipe:
    _, files, definitions = linear_recipe(kind, dot_path)
    files = (*files[:-1], "pairs", "experts")
    return Recipe(f"the kernels for {kind.name} experts", files, (*definitions, ("EXPERTS", 1)))


@cache
def attention_recipe(kv_type: KVType, generated: bool) -> Recipe:
    tokens = "generated" if generated else "prompt"
    files = ("common", "kv", "heads", "attention", f"attend_{tokens}")
    return Recipe(f"the kernels for {kv_type} KV", files, ((f"KV_{kv_type.upper()}", 1), (tokens.upper(), 1)))


def source_of(recipe: Recipe, group_size: int) -> str:
    constants = {
        "GROUP_SIZE": group_size,
        "TILE_ROWS": TILE_ROWS,
        "SPAN": SPAN,
        "KV_BLOCK_TOKENS": KV_BLOCK_TOKENS,
        "KV_GROUP_VALUES": KV_GROUP_VALUES,
        **{f"ACTIVATION_{activation.name}": activation.value for activation in Activation},
        **CONSTANTS,
        **dict(recipe.definitions),
    }
    folder = resources.files("nexamux.opencl_kernels")
    parts = [f"#define {name} {value}" for name, value in constants.items()]
    parts += [f'#line 1 "{name}.cl"\n' + (folder / f"{name}.cl").read_text("utf-8") for name in recipe.files]
    return "\n".join(parts)


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU


def fast_dot_paths(device: cl.Device) -> list[str]:
    """The paths of dot.cl worth trying. One that the chip lacks fails to build, or fails its check."""
    vendor = device.vendor_id if is_gpu(device) else 0
    paths = {_NVIDIA: ["NVIDIA"], _AMD: ["AMD", "AMD_MIXED_SIGN"]}.get(vendor, [])
    # Intel's compiler had the extension's functions before its driver listed it.
    return paths + ["KHRONOS"] * (vendor == _INTEL or "cl_khr_integer_dot_product" in device.extensions)


@dataclass(frozen=True, slots=True)
class Sizes:
    """What suits a device. None of it changes a result."""

    decode: int  # work-items to a work-group
    decode_groups: int  # the most work-groups that share a matrix
    prefill: int
    attend_generated: int
    attend_prompt: int


class Kernels:
    """Each call gives a new kernel object, so that a call site can keep its arguments bound."""

    def __init__(self, queue: cl.CommandQueue, scratch: cl.Buffer) -> None:
        self._queue, self.context = queue, queue.context
        device = queue.device
        most_items = min(device.max_work_group_size, device.max_work_item_sizes[0], _LARGEST_GROUP_SIZE)
        if most_items < TILE_ROWS:
            raise DeviceError(
                f"The OpenCL device's work-groups hold {most_items} items, but {TILE_ROWS} are needed."
            )
        if device.local_mem_size < _LEAST_LOCAL_BYTES:
            raise DeviceError(
                f"The OpenCL device has {format_bytes(device.local_mem_size)} of local memory, "
                f"but {format_bytes(_LEAST_LOCAL_BYTES)} is needed."
            )
        self.group_size = size = 1 << (most_items.bit_length() - 1)
        self.local_bytes: int = device.local_mem_size - _DRIVER_LOCAL_BYTES
        # A CPU runs a work-group's items one after another, the idle ones included.
        on_cpu = device.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.CPU
        wide = min(size, 64) if on_cpu else size
        self.sizes = Sizes(wide, 4 * device.max_compute_units, wide, min(wide, 128), min(wide, 128))
        self.recurrent_size = min(wide, 128)
        self._options = ["-w", *["-DON_CPU"] * on_cpu]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            # So that activations round to the same int8 as on the CPU.
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._programs: dict[tuple[Recipe, int], cl.Program] = {}
        self._program(SHARED, size)
        self.dot_path = self._choose_dot_path(scratch)

    def build_for(self, program: Program) -> None:
        """Ahead of its first step, so that a failure shows when a model is opened."""
        sizes, ops = self.sizes, program.ops
        linear_types, expert_types = matrices_of(program)
        for kind in linear_types:
            for size in (sizes.decode, sizes.prefill):
                self._program(linear_recipe(kind, self.dot_path), size)
        for kind in expert_types:
            self._program(ROUTING, self.group_size)
            for size in (sizes.decode, sizes.prefill):
                self._program(experts_recipe(kind, self.dot_path), size)
        if any(isinstance(op, Attention) for op in ops):
            for generated, size in ((True, sizes.attend_generated), (False, sizes.attend_prompt)):
                self._program(attention_recipe(program.kv_type, generated), size)
        features = features_of(program)
        if Feature.ROTATIONS in features:
            self._program(ROTATE, self.group_size)
        if Feature.RECURRENCE in features:
            self._program(RECURRENT, self.recurrent_size)

    def of(self, recipe: Recipe, name: str, size: int) -> cl.Kernel:
        return cl.Kernel(self._program(recipe, size), name)

    def shared(self, name: str) -> cl.Kernel:
        """For work-groups of `group_size`."""
        return self.of(SHARED, name, self.group_size)

    def linear(self, kind: TensorType, name: str, size: int) -> cl.Kernel:
        return self.of(linear_recipe(kind, self.dot_path), name, size)

    def experts(self, kind: TensorType, name: str, size: int) -> cl.Kernel:
        return self.of(experts_recipe(kind, self.dot_path), name, size)

    def attention(self, kv_type: KVType, generated: bool, name: str, size: int) -> cl.Kernel:
        return self.of(attention_recipe(kv_type, generated), name, size)

    def _program(self, recipe: Recipe, size: int) -> cl.Program:
        if (recipe, size) not in self._programs:
            try:
                self._programs[recipe, size] = self._build(recipe, size)
            except cl.Error as error:
                failure = f"The driver of {self._queue.device.name.strip()} can't build {recipe.what}"
                log.error("%s. Its build log:\n%s", failure, error)
                raise DeviceError(f"{failure}: {_first_fault(error)}.") from error
        return self._programs[recipe, size]

    def _build(self, recipe: Recipe, size: int) -> cl.Program:
        # The integer dot product is an OpenCL C 3.0 feature, and compilers default to 1.2.
        options = self._options + (["-cl-std=CL3.0"] if ("DOT_KHRONOS", 1) in recipe.definitions else [])
        program = cl.Program(self.context, source_of(recipe, size))
        program.build(options)
        return program

    def _choose_dot_path(self, scratch: cl.Buffer) -> str:
        for path in fast_dot_paths(self._queue.device):
            with suppress(cl.Error):
                if self._is_exact(path, scratch):
                    return path
        return "PLAIN"

    def _is_exact(self, dot_path: str, scratch: cl.Buffer) -> bool:
        recipe = Recipe("a dot product", ("common", "dot", "check_dot"), ((f"DOT_{dot_path}", 1),))
        kernel = cl.Kernel(self._build(recipe, self.group_size), "check_dot")
        cases = np.random.default_rng(0).integers(-128, 128, (self.group_size, 3, 16), np.int8)
        cases[:3, :2] = np.array([[-128, -128], [-128, 127], [127, 127]], np.int8)[..., None]
        expected = (cases[:, 0].astype(np.int32) * cases[:, 1]).sum(axis=1)
        cl.enqueue_copy(self._queue, scratch, cases)
        kernel.set_arg(0, scratch)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (self.group_size,), (self.group_size,))
        cl.enqueue_copy(self._queue, cases, scratch)
        return np.array_equal(cases.view(np.int32)[:, 2, 0], expected)


def _first_fault(error: cl.Error) -> str:
    """A build log may run to pages. Without a line that names an error, the first has the driver's code."""
    lines = str(error).splitlines() or ["no reason given"]
    fault = next((line for line in lines if re.search(r"\berror\s*:", line, re.IGNORECASE)), lines[0])
    return " ".join(fault.split())[:200].rstrip(".")
