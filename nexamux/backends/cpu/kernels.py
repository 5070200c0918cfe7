"""The C kernels for this processor."""

import os
from typing import Any

from nexamux._native import ffi, lib
from nexamux.errors import DeviceError
from nexamux.weights.tensor import TensorType

CData = Any  # cffi's objects have no static types

__all__ = ["INSTRUCTION_SETS", "CData", "best_isa", "ffi", "kernels_for", "lib", "native_type"]

INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # in the order of nx_isa


def best_isa() -> str:
    """The widest instruction set that the processor has and NEXAMUX_ISA allows."""
    cap = os.environ.get("NEXAMUX_ISA", "").strip().lower() or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise DeviceError(f"NEXAMUX_ISA is {cap!r}, but must be one of {', '.join(INSTRUCTION_SETS)}.")
    return INSTRUCTION_SETS[min(INSTRUCTION_SETS.index(cap), int(lib.nx_best_isa()))]


def kernels_for(isa: str) -> CData:
    return lib.nx_kernels_for(INSTRUCTION_SETS.index(isa))


def native_type(tensor_type: TensorType) -> int:
    return int(getattr(lib, f"NX_{tensor_type.name}"))
