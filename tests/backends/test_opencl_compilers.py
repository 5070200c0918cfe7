"""The kernels as clang compiles them for GPUs, with libclc standing in for the vendors' libraries."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nexamux.backends.opencl.kernels import (
    RECURRENT,
    ROTATE,
    ROUTING,
    SHARED,
    Recipe,
    attention_recipe,
    experts_recipe,
    linear_recipe,
    source_of,
)
from nexamux.weights.tensor import TensorType
from tests.conftest import missing

LIBCLC = Path("/usr/lib/clc")


def linked(library):
    return ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(LIBCLC / library)]


NVIDIA = ["-target", "nvptx64--nvidiacl", "-march=sm_61", *linked("nvptx64--nvidiacl.bc")]
AMD = ["-target", "amdgcn-mesa-mesa3d", "-mcpu=gfx906", *linked("gfx906-amdgcn-mesa-mesa3d.bc")]
RDNA3 = ["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1100"]
KHRONOS = ["-target", "spir64", "-emit-llvm", "-cl-std=CL3.0"]


def compiled(recipe, size, target):
    if not (shutil.which("clang-15") and LIBCLC.is_dir()):
        missing("Install clang-15 and libclc-15 to compile the OpenCL kernels for GPUs.")
    command = ["clang-15", "-x", "cl", "-cl-std=CL1.2", "-nogpulib", "-O3", "-w", "-S", "-o-", *target, "-"]
    done = subprocess.run(command, input=source_of(recipe, size), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ptx_kernels(recipe, size):
    text = compiled(recipe, size, NVIDIA)
    assert "__local_depot" not in text  # a private array, which would lie in device memory
    return {entry.split("(")[0]: entry for entry in text.split(".entry ")[1:]}


def amd_code(recipe, size, most_registers):
    text = compiled(recipe, size, AMD)
    assert set(re.findall(r"; ScratchSize: (\d+)", text)) == {"0"}
    assert max(map(int, re.findall(r"; NumVgprs: (\d+)", text))) <= most_registers
    return text


def test_nvidia_multiplies_with_dp4a_from_wide_loads():
    kernels = ptx_kernels(linear_recipe(TensorType.TQ2_0, "NVIDIA"), 256)
    for name, products in [("decode", 32), ("prefill", 64)]:
        assert kernels[name].count("dp4a.s32.s32") >= products
        assert kernels[name].count("ld.global.v4.u32") >= 2
        assert kernels[name].count("ld.shared.v4.u32") >= 8


def test_amd_multiplies_with_dot4_and_spills_nothing():
    text = amd_code(linear_recipe(TensorType.Q2_0, "AMD"), 256, most_registers=128)
    assert text.count("v_dot4_i32_i8") >= 32 + 64


@pytest.mark.parametrize(
    ("path", "target", "instruction"),
    [("AMD_MIXED_SIGN", RDNA3, "v_dot4_i32_iu8"), ("KHRONOS", KHRONOS, "dot_4x8packed_ss_int")],
)
def test_the_other_dot_products_compile(path, target, instruction):
    recipe = Recipe("", ("common", "dot", "check_dot"), ((f"DOT_{path}", 1),))
    assert compiled(recipe, 64, target).count(instruction) >= 4


def test_attention_loads_wide_and_spills_nothing():
    assert ptx_kernels(attention_recipe("q8_0", True), 128)["attend_generated"].count("ld.global.v4.u32") >= 4
    amd_code(attention_recipe("f16", False), 128, most_registers=152)


def test_a_delta_net_keeps_its_state_in_registers_and_moves_it_in_wide_words():
    rule = ptx_kernels(RECURRENT, 128)["delta_rule"]
    assert rule.count("ld.global.v4.f32") == rule.count("st.global.v4.f32") == 8
    amd_code(RECURRENT, 128, most_registers=152)


def test_rows_are_read_in_wide_words_and_nothing_spills():
    assert "ld.global.v4.f32" in ptx_kernels(ROTATE, 256)["rotate_rows"]
    assert "ld.global.v4.f32" in ptx_kernels(SHARED, 256)["evaluate"]
    for recipe in (ROTATE, SHARED, ROUTING):
        amd_code(recipe, 256, most_registers=64)


def test_experts_multiply_as_other_matrices_do():
    assert "choose_experts" in ptx_kernels(ROUTING, 256)
    kernels = ptx_kernels(experts_recipe(TensorType.Q4_K, "NVIDIA"), 256)
    assert all(kernels[name].count("dp4a.s32.s32") >= 16 for name in ("decode_experts", "prefill_experts"))
