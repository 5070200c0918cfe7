"""Builds the AVX-512 kernels on emulated intrinsics, for processors that can't run them."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from nexamux.backends.cpu.kernels import ffi, lib

HEADER = Path(__file__).with_name("emulated_avx512.h")
NATIVE = Path(__file__).parents[2] / "native"


def can_emulate():
    return lib.nx_best_isa() == lib.NX_AVX2 and Path("/usr/include/simde").is_dir()


@cache
def emulated_kernels(folder):
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [HEADER, *sorted(NATIVE.rglob("*.[ch]"))]))
    library = folder / f"avx512-{digest.hexdigest()[:16]}.so"
    with HEADER.open() as lock:  # tests run in several processes
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _build(library)
    table = ctypes.c_char.in_dll(ctypes.CDLL(str(library)), "avx512_kernels")
    return ffi.cast("nx_kernels *", ctypes.addressof(table))


def _build(library):
    sources = [NATIVE / name for name in ("avx512/avx512.c", "dispatch.c", "pool.c", "linux.c")]
    flags = [
        "-O1",
        "-finline-small-functions",
        "-shared",
        "-fPIC",
        "-mavx2",
        "-mfma",
        "-mf16c",
        "-ffp-contract=off",
        "-Wno-psabi",
    ]
    # One table stands for all three, and nothing is unrolled or forced inline, which keeps the build short.
    defines = [f"-D{isa}_kernels=avx512_kernels" for isa in ("portable", "avx2")]
    defines += [f'-DEMULATED_INTRINSICS="{HEADER}"', "-DUNROLLED=", "-Dalways_inline=unused"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *defines, *sources, "-lm", "-o", library], check=True)
