"""Building the kernels for a device: the shared ones at start, a tensor or KV type's when a model has it."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import resources

import numpy as np
import pyopencl as cl

from nexamux.backends.opencl.tiles import TILE_ROWS, blocks_of
from nexamux.backends.program import KV_BLOCK_TOKENS, KV_GROUP_VALUES, Activation, KVType
from nexamux.errors import DeviceError
from nexamux.weights.tensor import TensorType

PREFILL_TOKENS = 8  # that share each unpacked group of weights

ATTENTION_FILES = ("common", "kv", "attention")
SHARED_FILES = (*ATTENTION_FILES, "place", "select")
LINEAR_FILES = ("common", "dot", "unpack", "linear")
_CHECK_FILES = ("common", "dot", "check_dot")
_PREFERRED_GROUP_SIZE = 128
_NVIDIA, _AMD = 0x10DE, 0x1002  # PCI vendor ids


def source_of(files: tuple[str, ...], group_size: int, definitions: Mapping[str, int]) -> str:
    constants = {
        "GROUP_SIZE": group_size,
        "TILE_ROWS": TILE_ROWS,
        "PREFILL_TOKENS": PREFILL_TOKENS,
        "KV_BLOCK_TOKENS": KV_BLOCK_TOKENS,
        "KV_GROUP_VALUES": KV_GROUP_VALUES,
        "ACTIVATION_SILU": Activation.SILU.value,
        **definitions,
    }
    folder = resources.files("nexamux.opencl_kernels")
    parts = [f"#define {name} {value}" for name, value in constants.items()]
    parts += [f'#line 1 "{name}.cl"\n' + (folder / f"{name}.cl").read_text("utf-8") for name in files]
    return "\n".join(parts)


def linear_definitions(kind: TensorType, dot_path: str) -> dict[str, int]:
    blocks = blocks_of(kind)
    return {
        f"DOT_{dot_path}": 1,
        f"TYPE_{kind.name}": 1,
        "BLOCK_BYTES": blocks.nbytes,
        "BLOCK_COLUMNS": blocks.columns,
        "GROUP_COLUMNS": blocks.group_columns,
    }


def fast_dot_paths(device: cl.Device) -> list[str]:
    """The paths of dot.cl worth trying. One that the chip lacks fails to build, or fails its check."""
    paths = {_NVIDIA: ["NVIDIA"], _AMD: ["AMD", "AMD_MIXED_SIGN"]}.get(device.vendor_id, [])
    return paths + (["KHRONOS"] if "cl_khr_integer_dot_product" in device.extensions else [])


class Kernels:
    """Each call gives a new kernel object, so that a call site can keep its arguments bound."""

    def __init__(self, queue: cl.CommandQueue, scratch: cl.Buffer) -> None:
        self._queue = queue
        device = queue.device
        most_items = min(device.max_work_group_size, device.max_work_item_sizes[0], _PREFERRED_GROUP_SIZE)
        if most_items < TILE_ROWS:
            raise DeviceError(
                f"The OpenCL device's work-groups hold {most_items} items, but {TILE_ROWS} are needed."
            )
        self.group_size = 1 << (most_items.bit_length() - 1)
        self._options = ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            # So that activations round to the same int8 as on the CPU.
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._shared = self._build(SHARED_FILES, {})
        self.dot_path = self._choose_dot_path(scratch)
        self._linear: dict[TensorType, cl.Program] = {}
        self._attention: dict[KVType, cl.Program] = {"f16": self._shared}

    def shared(self, name: str) -> cl.Kernel:
        return cl.Kernel(self._shared, name)

    def linear(self, kind: TensorType, name: str) -> cl.Kernel:
        if kind not in self._linear:
            self._linear[kind] = self._build(LINEAR_FILES, linear_definitions(kind, self.dot_path))
        return cl.Kernel(self._linear[kind], name)

    def attention(self, kv_type: KVType, name: str) -> cl.Kernel:
        if kv_type not in self._attention:
            self._attention[kv_type] = self._build(ATTENTION_FILES, {f"KV_{kv_type.upper()}": 1})
        return cl.Kernel(self._attention[kv_type], name)

    def _build(self, files: tuple[str, ...], definitions: Mapping[str, int]) -> cl.Program:
        # The integer dot() is an OpenCL C 3.0 feature, and compilers default to 1.2.
        options = self._options + (["-cl-std=CL3.0"] if "DOT_KHRONOS" in definitions else [])
        program = cl.Program(self._queue.context, source_of(files, self.group_size, definitions))
        try:
            program.build(options)
        except cl.Error as error:
            raise DeviceError(f"The OpenCL driver can't build the kernels: {error}") from error
        return program

    def _choose_dot_path(self, scratch: cl.Buffer) -> str:
        for path in fast_dot_paths(self._queue.device):
            with suppress(DeviceError, cl.Error):
                if self._is_exact(path, scratch):
                    return path
        return "PLAIN"

    def _is_exact(self, dot_path: str, scratch: cl.Buffer) -> bool:
        kernel = cl.Kernel(self._build(_CHECK_FILES, {f"DOT_{dot_path}": 1}), "check_dot")
        cases = np.random.default_rng(0).integers(-128, 128, (self.group_size, 3, 16), np.int8)
        cases[:3, :2] = np.array([[-128, -128], [-128, 127], [127, 127]], np.int8)[..., None]
        expected = (cases[:, 0].astype(np.int32) * cases[:, 1]).sum(axis=1)
        cl.enqueue_copy(self._queue, scratch, cases)
        kernel.set_arg(0, scratch)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (self.group_size,), (self.group_size,))
        cl.enqueue_copy(self._queue, cases, scratch)
        return np.array_equal(cases.view(np.int32)[:, 2, 0], expected)
