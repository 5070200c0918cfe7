import random
import re

import pytest

from nexamux.errors import ModelError
from nexamux.weights.header import MAX_HEADER_BYTES, parse_header
from nexamux.weights.tensor import Tensor, TensorType
from tests.weights.raw_gguf import array, gguf, key, strings, tensor, text, u32

TOKENS = strings("tokenizer.ggml.tokens", ["a", "b"])


def parse(raw, file_bytes=None):
    return parse_header(lambda at, count: raw[at : at + count].ljust(count, b"\0"), file_bytes or len(raw))


REFUSALS = {
    "empty": (b"", "not a GGUF"),
    "web page": (b"<html>Not found</html>", "not a GGUF"),
    "version 1": (gguf(version=1), "version 1 "),
    "big-endian": (gguf(version=3 << 24), "Big-endian"),
    "tensor count": (gguf(counts=(1 << 60, 0)), f"{1 << 60} tensors"),
    "key count": (gguf(counts=(0, 1 << 60)), f"{1 << 60} metadata keys"),
    "string length": (gguf([key("k", 8, b"\xff" * 8)]), "past the end"),
    "number count": (gguf([array("k", 4, 1 << 62)]), "past the end"),
    "string count": (gguf([array("k", 8, 1 << 62)]), "limit of 2097152 strings"),
    "item length": (gguf([array("k", 8, 3, bytes(8) + b"\xff" * 8)]), "past the end"),
    "duplicate key": (gguf([u32("k", 1), u32("k", 2)]), "'k' appears twice"),
    "key encoding": (gguf([u32(b"\xff", 1)]), "not UTF-8"),
    "nested array": (gguf([array("k", 9, 1)]), "nested"),
    "value type": (gguf([key("k", 13, b"")]), "value type 13"),
    "item type": (gguf([array("k", 13, 0)]), "value type 13"),
    "alignment 0": (gguf([u32("general.alignment", 0)]), "power of two"),
    "alignment 48": (gguf([u32("general.alignment", 48)]), "power of two"),
    "alignment text": (gguf([text("general.alignment", "32")]), "power of two"),
    "alignment 1": (gguf([u32("general.alignment", 1)]), "least supported is 4"),
    "duplicate tensor": (gguf([], [tensor(), tensor(offset=32)], 64), "'t' appears twice"),
    "long name": (gguf([], [tensor("n" * 64)], 32), "limit is 63"),
    "rank 5": (gguf([], [tensor(dims=(1,) * 5)], 32), "5 dimensions"),
    "rank 0": (gguf([], [tensor(dims=())], 32), "0 dimensions"),
    "overflow": (gguf([], [tensor(dims=(1 << 32, 1 << 32))]), "impossible shape"),
    "no rows": (gguf([], [tensor(dims=(8, 0))]), "impossible shape"),
    "IQ2_XS": (gguf([], [tensor(type_id=17)]), "type IQ2_XS"),
    "unknown type": (gguf([], [tensor(type_id=999)]), "type id 999"),
    "partial block": (gguf([], [tensor(dims=(16, 2), type_id=8)], 64), "not whole Q8_0 blocks"),
    "overlap": (gguf([], [tensor(), tensor("u")], 64), "offset 0, where 32"),
    "gap": (gguf([], [tensor(), tensor("u", offset=64)], 96), "offset 64, where 32"),
    "short data": (gguf([], [tensor()], 31), "'t' ends past the end"),
    "no I2_S scale": (gguf([], [tensor(dims=(128,), type_id=36)], 32), "ends past the end"),
    "OxiBonsai key": (gguf([u32("oxibonsai.x", 1)]), "OxiBonsai"),
    "OxiBonsai version": (gguf([text("general.quantization_version", "TQ2")]), "OxiBonsai"),
    "token id": (gguf([TOKENS, u32("tokenizer.ggml.eos_token_id", 2)]), "eos_token_id is 2"),
    "token types": (gguf([TOKENS, array("tokenizer.ggml.token_type", 0, 3, b"111")]), "3 entries for 2"),
    "42 fits neither": (gguf([], [tensor(dims=(128, 64), type_id=42), tensor("u", offset=32)]), "neither"),
    "42 fits both": (gguf([], [tensor(dims=(128,), type_id=42)], 64), "does not show whether"),
}


@pytest.mark.parametrize(("raw", "reason"), REFUSALS.values(), ids=REFUSALS)
def test_refusal_names_its_cause(raw, reason):
    with pytest.raises(ModelError, match=re.escape(reason)):
        parse(raw)


def test_header_size_is_bounded_even_in_a_huge_file():
    with pytest.raises(ModelError, match="limit of 64 MiB"):
        parse(gguf([key("k", 8, MAX_HEADER_BYTES.to_bytes(8, "little"))]), file_bytes=1 << 40)


def test_untrusted_names_are_escaped_and_cut_short():
    name = "\x1b[2J" + "x" * 1000
    with pytest.raises(ModelError) as refusal:
        parse(gguf([u32(name, 1), u32(name, 1)]))
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize("version", [2, 3])
def test_tensors_are_placed_by_the_files_alignment(version):
    tensors = [tensor("a", (3, 2)), tensor("b", (32, 1, 2), 8, offset=256)]
    raw = gguf([u32("general.alignment", 256)], tensors, 256 + 68, version, alignment=256)
    assert list(parse(raw).tensors.values()) == [
        Tensor("a", TensorType.F32, (2, 3), 256),
        Tensor("b", TensorType.Q8_0, (2, 1, 32), 512),
    ]


@pytest.mark.parametrize("layout", [TensorType.Q2_0, TensorType.PQ2_0])
@pytest.mark.parametrize("is_last", [False, True])
def test_id_42_is_told_by_size(layout, is_last):
    nbytes = layout.bytes_for(128 * 64)
    followers = [] if is_last else [tensor("u", offset=nbytes)]
    raw = gguf([], [tensor(dims=(128, 64), type_id=42), *followers], nbytes + 32 * len(followers))
    assert parse(raw).tensors["t"].type is layout


SOUND = gguf(
    [text("name", "x"), TOKENS, u32("tokenizer.ggml.eos_token_id", 1), array("n", 0, 2, b"12")],
    [tensor("a", (128, 16), 42), tensor("b", offset=576)],
    576 + 32,
)


def test_every_truncation_is_refused():
    parse(SOUND)
    for length in range(len(SOUND)):
        with pytest.raises(ModelError):
            parse(SOUND[:length])


def test_damage_is_refused_or_leaves_tensors_inside_the_file():
    rng = random.Random(0)
    for _ in range(3000):
        raw = bytearray(SOUND)
        for _ in range(rng.randint(1, 3)):
            raw[rng.randrange(len(SOUND) - 608)] = rng.choice([0, 1, 8, 9, 255, rng.randrange(256)])
        try:
            header = parse(bytes(raw))
        except ModelError:
            continue
        assert all(t.offset + t.nbytes <= len(raw) for t in header.tensors.values())
