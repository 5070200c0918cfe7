"""Every failure leaves as an OpenAI-style error."""

import logging
from collections.abc import Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from nexamux.errors import BusyError, NexaMuxError, RequestError, UnknownModelError

log = logging.getLogger(__name__)


class HttpError(RequestError):
    """A refusal that has a status of its own."""

    def __init__(
        self, status: int, message: str, code: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.headers = headers


def report(error: Exception) -> bytes:
    """The JSON that tells the client. A failure that isn't the client's doing is logged too."""
    message, kind, field, code = str(error), "server_error", None, None
    if isinstance(error, RequestError):
        kind, field, code = "invalid_request_error", error.field, error.code
    elif isinstance(error, BusyError):
        kind, code = "rate_limit_error", "queue_full"
    elif isinstance(error, NexaMuxError):
        log.error("A request failed: %s", error)
    else:
        log.error("A request failed unexpectedly.", exc_info=error)
        message = "The server failed unexpectedly; its log has the details."
    # A quoted header or file name may hold bytes that aren't UTF-8.
    message = message.encode(errors="backslashreplace").decode()
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": field, "code": code}})


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return _response(HttpError(404, f"There is no route {request.path}.", "unknown_route"))
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"{request.path} takes {allowed}, not {request.method}."
        return _response(HttpError(405, message, "method_not_allowed", {"Allow": allowed}))
    except Exception as error:
        return _response(error)


def _response(error: Exception) -> web.Response:
    headers = None
    match error:
        case HttpError():
            status, headers = error.status, error.headers
        case BusyError():
            status, headers = 429, {"Retry-After": "1"}
        case UnknownModelError():
            status = 404
        case RequestError():
            status = 400
        case _:
            status = 500
    return web.Response(status=status, headers=headers, body=report(error), content_type="application/json")
