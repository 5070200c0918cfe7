"""GGUF bytes put together by hand, so that they can be wrong in ways no writer allows."""

import struct

F32 = 0


def string(text):
    raw = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(raw)) + raw


def key(name, value_type, payload):
    return string(name) + struct.pack("<I", value_type) + payload


def u32(name, value):
    return key(name, 4, struct.pack("<I", value))


def text(name, value):
    return key(name, 8, string(value))


def array(name, item_type, count, payload=b""):
    return key(name, 9, struct.pack("<IQ", item_type, count) + payload)


def strings(name, values):
    return array(name, 8, len(values), b"".join(map(string, values)))


def tensor(name="t", dims=(8,), type_id=F32, offset=0):
    """`dims` is in the file's order, row length first."""
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)


def gguf(keys=(), tensors=(), data_bytes=0, version=3, counts=None, alignment=32):
    counts = counts or (len(tensors), len(keys))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment + data_bytes)
