"""JSON in and out. Whatever is wrong with a body becomes an error that names the field."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import msgspec
from aiohttp import web

from nexamux.errors import RequestError
from nexamux.server import limits
from nexamux.server.errors import HttpError
from nexamux.sizes import format_bytes

Body = TypeVar("Body", bound=msgspec.Struct)

# Fields that would change the answer and can't be honoured, each with the values that change nothing.
Unsupported = Mapping[str, tuple[object, ...]]

_NULL = msgspec.Raw(b"null")
_COMPLAINT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"missing required field `(.*)`")


def json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


async def read_body(request: web.Request, kind: type[Body], unsupported: Unsupported) -> Body:
    """A field set to null counts as absent, and one that neither `kind` nor `unsupported` has is ignored."""
    data = await _read(request)
    with _explained():
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        fields = {name: _without_point(value) for name, value in fields.items() if value != _NULL}
        for name, neutral in unsupported.items():
            if name in fields and msgspec.json.decode(fields[name]) not in neutral:
                raise not_supported(name)
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)


async def read_fields(request: web.Request) -> dict[str, object]:
    """All of them, nulls included."""
    data = await _read(request)
    with _explained():
        return msgspec.json.decode(data, type=dict[str, object])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise _invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    except RecursionError:
        raise RequestError("The body is nested too deeply.", code="invalid_json") from None


def not_supported(field: str) -> RequestError:
    message = f"`{field}` is not supported, and ignoring it would change the answer; leave it out."
    return RequestError(message, field, "unsupported_parameter")


def _without_point(value: msgspec.Raw) -> msgspec.Raw:
    """A client that takes its numbers from sliders sends 40.0 for 40."""
    return msgspec.Raw(bytes(value).removesuffix(b".0"))


async def _read(request: web.Request) -> bytes:
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise _too_large()
    try:
        return (await request.read()).removeprefix(BOM_UTF8)
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("The body is cut short, or not encoded as its headers say.") from None


def _too_large() -> HttpError:
    return HttpError(413, f"The body is larger than {format_bytes(limits.BODY_BYTES)}.", "body_too_large")


def _invalid_field(error: msgspec.ValidationError) -> RequestError:
    """msgspec gives the path to the field only as part of its message."""
    parts = _COMPLAINT.fullmatch(str(error))
    assert parts
    complaint, field = parts[1], (parts[2] or "").removesuffix("[...]")
    if missing := _MISSING.search(complaint):
        field = f"{field}.{missing[1]}".removeprefix(".")
        return RequestError(f"`{field}` is required.", field, "missing_required_parameter")
    subject = f"`{field}`" if field else "The body"
    return RequestError(f"{subject} is invalid. {complaint}.", field or None, "invalid_value")
