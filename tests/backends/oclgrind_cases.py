"""What test_oclgrind.py runs under Oclgrind. It is an interpreter, so every shape is as small as can be.

Arguments: a folder, then cases. A KV type runs a layer, a tensor type a wide matrix, and any other name
that function. Each result is compared with the CPU's.
Last come faults made on purpose, in the kernel `faulty` and in a call.
"""

import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pyopencl as cl

from benchmarks.noise import random_matrix_bytes
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.opencl.device import OpenCLDevice
from nexamux.backends.opencl.discovery import find_devices
from nexamux.backends.opencl.geometry import GENERATED_TILE, chunk_columns
from nexamux.backends.ops import (
    Attention,
    Buffer,
    Cache,
    Convolution,
    DeltaNet,
    Evaluate,
    LayerNorm,
    Linear,
    Norm,
    Projection,
    Rope,
    Rotate,
    Rotation,
    Select,
    Source,
)
from nexamux.backends.program import KV_BLOCK_TOKENS, KVType, Store, Unit
from nexamux.models import load_model
from nexamux.sizes import MIB
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import TensorType
from tests.backends.mixtures import Mixture, Routed
from tests.backends.programs import STALE, Kept, Part, loaded, program_of
from tests.model_files import write_tensors, write_tiny_model

FAULTY = """kernel void faulty(global int *out) {
    local int raced, unset[4];
    raced = get_local_id(0);
    out[get_local_id(0)] = raced + unset[get_local_id(0)];
    out[4 + get_local_id(0)] = 0;
}"""


def main(folder, cases):
    write_whole_buffers()
    (found,) = (found for found in find_devices() if found.handle.platform.name == "Oclgrind")
    cpu = CPUDevice(64 * MIB, [0], "portable")
    with closing(OpenCLDevice(found, 16 * MIB)) as device, closing(cpu):
        for case in cases:
            run = (
                layer
                if case in get_args(KVType)
                else matrix
                if case in TensorType.__members__
                else OTHERS[case]
            )
            actual, expected = (run(each, folder, case) for each in (device, cpu))
            assert np.abs(actual - expected)[actual != -np.inf].max() < 0.05 * np.abs(expected).max(), case
        make_faults(device._shared.queue)
    print(found.handle.platform.name)


def write_whole_buffers():
    """After a host's write to part of a buffer, Oclgrind 21.10 tracks only that many bytes of it. New memory
    is also made NaN here, so that a kernel which uses what nobody wrote gets a wrong result."""
    copy = cl.enqueue_copy

    def patched_copy(queue, to, data, dst_offset=0, **options):
        if not isinstance(data, np.ndarray):
            return copy(queue, to, data, **options)
        whole = np.empty(to.size, np.uint8)
        copy(queue, whole, to, wait_for=options.get("wait_for"))
        whole[dst_offset : dst_offset + data.nbytes] = data.reshape(-1).view(np.uint8)
        return copy(queue, to, whole)

    cl.enqueue_copy = patched_copy
    cl.enqueue_fill_buffer = lambda queue, to, *_: copy(queue, to, np.full(to.size, 255, np.uint8))


def matrix(device, folder, type_name):
    """Of two chunks and a ragged tile, normed, and added to its output."""
    kind, rng = TensorType[type_name], np.random.default_rng(0)
    columns = chunk_columns(kind) + kind.block_weights
    stored = (kind, (17, columns), random_matrix_bytes(kind, 17, columns, rng))
    file = ModelFile(write_tensors(folder / "matrix.gguf", {"m": stored, "norm": np.ones(columns)}))
    x, out, m = Buffer("x", columns), Buffer("out", 17), file.tensors["m"]
    norm, first = Norm(file.tensors["norm"], 1e-5), Projection(m, out, scale=m.trailing_scale())
    ops = [Linear(Source(x), (first,)), Linear(Source(x, norm=norm), (replace(first, accumulate=True),))]
    hidden = rng.standard_normal((3, columns))
    with loaded(device, program_of(ops, x, out), file) as model:
        return model.step(Part("a", hidden[:2], generated=True), Part("b", hidden[2:]))


def layer(device, folder, kv_type):
    """Generated and prompt tokens in one step, each crossing into a second tile of attention."""
    shape = {"layers": 1, "hidden": 32, "ffn": 32, "heads": 2, "kv_heads": 1, "head_size": 16}
    file = ModelFile(write_tiny_model(folder / "layer.gguf", "qwen3", TensorType.Q8_0, **shape))
    program = load_model(file).program
    ops = program.units[0].ops
    norm = ops[0].source.norm
    unit = Unit("layer", (LayerNorm(program.hidden, norm, norm.weight), *ops))
    program = replace(program, units=(unit,), logits=ops[-1].out, kv_type=kv_type)
    hidden = np.random.default_rng(0).standard_normal((2, 32))
    with loaded(device, program, file) as model:
        for sequence, tokens in [("a", GENERATED_TILE - 1), ("b", 2 * KV_BLOCK_TOKENS - 1)]:
            model.restore(
                sequence, Kept(tokens, (empty_blocks(model, tokens // KV_BLOCK_TOKENS + 1), [], []))
            )
        return model.step(
            Part("a", hidden, True, 1, candidates=20), Part("b", hidden, False, 1, candidates=20)
        )


def window(device, folder, _):
    """Gated, across two tiles, with the blocks behind it gone. Then again for the wanted rows alone."""
    x, k, out = Buffer("x", 32), Buffer("k", 16), Buffer("out", 16)
    few_x, few_out = (replace(buffer, per_output=True) for buffer in (x, out))
    op = Attention(
        x, k, k, out, Cache(0, 1, 16, 5), Rope(np.ones(2), False), v_eps=0.1, gated=True, growth=0.1
    )
    ops = [Evaluate(Source(x.columns(3, 16)), k), Select(x, None, few_x), op]
    program = program_of([*ops, replace(op, q=few_x, k=None, v=None, out=few_out)], x, few_out)
    hidden = np.random.default_rng(0).standard_normal((2, 32))
    with loaded(device, program, weights(folder, {"unused": (1,)})) as model:
        for sequence in "ab":
            blocks = [STALE] * 3 + empty_blocks(model, 1, Store.WINDOW)
            model.restore(sequence, Kept(GENERATED_TILE - 1, ([], blocks, [])))
        return model.step(Part("a", hidden, True), Part("b", hidden, False, 1))


def recurrence(device, folder, _):
    """A prompt of two batches, then from its state generated tokens, which take the fused way."""
    file = weights(folder, {"filter": (96, 3), "one": (1,), "norm": (32,)})
    t, x, one = file.tensors, Buffer("x", 97), Buffer("one", 1)
    qkv, gate, out, turned = Buffer("qkv", 96), *(Buffer(name, 32) for name in ("gate", "out", "turned"))
    norm = Norm(t["norm"], 1e-5)
    ops = [
        Evaluate(Source(x.columns(0, 1)), one),
        Evaluate(Source(x.columns(0, 32), norm=norm), gate, cap=3, row_gate=one),
        Convolution(Source(x.columns(1, 96)), t["filter"], qkv, silu=True),
        DeltaNet(qkv, one, one, gate, out, t["one"], t["one"], norm, 1),
        Rotate(Source(out), Rotation(16, np.float32([1, -1] * 16)), turned),
    ]
    hidden = np.random.default_rng(0).standard_normal((9, 97))
    with loaded(device, program_of(ops, x, turned), file) as model:
        first = model.step(Part("a", hidden))
        return np.vstack([first, model.step(Part("b", hidden[:2], True, forked_from="a"))])


def rotation(device, folder, _):
    """Of two segments, with a narrow matrix in its launch."""
    file = weights(folder, {"m": (1, 1056), "norm": (1056,)})
    x, turned, a, b = Buffer("x", 1056), Buffer("turned", 1056), Buffer("a", 1), Buffer("b", 1)
    source, m = Source(x, norm=Norm(file.tensors["norm"], 1e-5)), file.tensors["m"]
    ops = [
        Rotate(source, Rotation(32, np.float32([1, -1, -1] * 352)), turned),
        Linear(Source(turned), (Projection(m, a),)),
        Linear(source, (Projection(m, b),)),
        Evaluate(Source(a), b, accumulate=True),
    ]
    with loaded(device, program_of(ops, x, b), file) as model:
        return model.step(Part("a", np.random.default_rng(0).standard_normal((1, 1056)), True))


def experts(device, folder, _):
    def write(**tensors):
        return ModelFile(write_tensors(folder / "experts.gguf", tensors))

    rng = np.random.default_rng(0)
    mixture, hidden = Mixture(write, rng, width=32, count=3, used=2), rng.standard_normal((3, 35))
    with closing(Routed(device, mixture)) as model:
        resident = model.step(Part("a", hidden[:2], True), Part("b", hidden[2:]))
    with closing(Routed(device, mixture, group=1)) as model:
        return np.vstack([resident, model.step(Part("a", hidden[:1], True))])


OTHERS = {run.__name__: run for run in (window, recurrence, rotation, experts)}


def weights(folder, shapes):
    rng = np.random.default_rng(0)
    return ModelFile(
        write_tensors(folder / "floats.gguf", {name: -rng.random(s) for name, s in shapes.items()})
    )


def empty_blocks(model, count, store=Store.KV):
    """As if spilled, with keys and values of zero."""
    blocks = [model.runner.spill_kv_block(model.runner.new_kv_block(store)) for _ in range(count)]
    for block in blocks:
        np.frombuffer(block, np.uint8).fill(0)
    return blocks


def make_faults(queue):
    program = cl.Program(queue.context, FAULTY).build(["-cl-opt-disable"])
    kernel = cl.Kernel(program, "faulty")
    kernel(queue, (4,), (4,), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 16)).wait()
    with suppress(cl.Error):
        cl.Kernel(program, "missing")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
