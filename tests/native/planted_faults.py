"""Misuses of the kernels that the sanitizers must report. Only `test_sanitizers.py` runs these."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from nexamux.backends.cpu.kernels import lib
from nexamux.backends.ops import Attention, Buffer, Cache, Linear, Projection, Rope, Source
from nexamux.backends.select import open_device
from nexamux.weights.file import ModelFile
from tests.backends.programs import loaded, program_of
from tests.model_files import write_tensors

X, OUT = Buffer("x", 16), Buffer("out", 16)


def run(device, file, op, offsets=()):
    program = program_of([op], X, OUT)
    program.offsets.update(offsets)
    with loaded(device, program, file) as model:
        model.results(np.ones((1, 16)), generated=True)


def nothing_wrong(device, file):
    run(device, file, Linear(Source(X), (Projection(file.tensors["matrix"], OUT),)))


def writing_past_a_row_of_scratch(device, file):
    run(device, file, Linear(Source(X), (Projection(file.tensors["matrix"], OUT, first_column=1),)))


def reading_past_a_tensor(device, file):
    narrow = replace(file.tensors["matrix"], shape=(16, 15))
    run(device, file, Linear(Source(X), (Projection(narrow, OUT),)))


def writing_past_a_kv_block(device, file):
    cache, rope = Cache(0, 1, 16), Rope(np.ones(8), interleaved=False)
    run(device, file, Attention(X, X, X, OUT, cache, rope), {cache: 2048})


def overflowing_an_int(device, file):
    lib.nx_input_bytes(device.kernels, lib.NX_Q8_0, 2**31 - 1, 2**31 - 1, 1)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (nothing_wrong, ""),
        (writing_past_a_row_of_scratch, "AddressSanitizer"),
        (reading_past_a_tensor, "AddressSanitizer"),
        (writing_past_a_kv_block, "AddressSanitizer"),
        (overflowing_an_int, "signed integer overflow"),
    ],
)
def test_a_planted_fault_is_reported(tmp_path, capfd, fault, report):
    file = ModelFile(write_tensors(tmp_path / "m.gguf", {"matrix": np.eye(16)}))
    if not (child := os.fork()):
        try:
            with closing(open_device("cpu", 64 << 20, 1)) as device:
                fault(device, file)
            os._exit(0)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (1 if report else 0)
    assert report in capfd.readouterr().err
