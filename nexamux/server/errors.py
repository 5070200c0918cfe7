"""Every failure leaves in the shape of the protocol that the client speaks."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from nexamux.errors import BusyError, NexaMuxError, NoNodeError, RequestError, UnknownModelError

log = logging.getLogger(__name__)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class HttpError(RequestError):
    """A refusal that has a status of its own."""

    def __init__(
        self, status: int, message: str, code: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.headers = headers


# Left on the HTTP request, for the log. The error itself would keep its traceback, and so the body, alive.
ERROR_CODE = web.RequestKey("error_code", str)


def report(error: Exception) -> bytes:
    return msgspec.json.encode(openai_error(error))


def openai_error(error: Exception) -> dict[str, Any]:
    refusal = as_refusal(error)
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if refusal.status == 429 else kind
    field = error.field if isinstance(error, RequestError) else None
    return {"error": {"message": _tell(error), "type": kind, "param": field, "code": refusal.code or None}}


def anthropic_error(error: Exception) -> dict[str, Any]:
    refusal, message = as_refusal(error), _tell(error)
    if refusal.code == "context_length_exceeded":
        message = f"The prompt is too long. {message}"  # Claude Code and other agents look for these words
    kind = _ANTHROPIC_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(error: Exception) -> dict[str, Any]:
    return {"error": _tell(error)}


def _tell(error: Exception) -> str:
    """The message for the client. A failure that isn't the client's doing is logged too."""
    if not isinstance(error, NexaMuxError):
        log.error("A request failed unexpectedly.", exc_info=error)
    elif not isinstance(error, RequestError | BusyError):
        log.error("A request failed: %s", error)
    # A quoted header or file name may hold bytes that aren't UTF-8.
    return str(as_refusal(error)).encode(errors="backslashreplace").decode()


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return _response(request, HttpError(404, f"There is no route {request.path}.", "unknown_route"))
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"{request.path} takes {allowed}, not {request.method}."
        return _response(request, HttpError(405, message, "method_not_allowed", {"Allow": allowed}))
    except Exception as error:
        return _response(request, error)


def _response(http: web.Request, error: Exception) -> web.Response:
    refusal = as_refusal(error)
    http[ERROR_CODE] = refusal.code or ""
    body = msgspec.json.encode(_shape_for(http)(error))
    return web.Response(
        status=refusal.status, headers=refusal.headers, body=body, content_type="application/json"
    )


def _shape_for(http: web.Request) -> Callable[[Exception], object]:
    if http.path.startswith("/api/"):
        return ollama_error
    if http.path.startswith("/v1/messages") or "anthropic-version" in http.headers:
        return anthropic_error
    return openai_error


def as_refusal(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case BusyError():
            return HttpError(429, str(error), "queue_full", {"Retry-After": "1"})
        case NoNodeError():
            return HttpError(503, str(error), "no_node", {"Retry-After": "5"})
        case RequestError():
            return HttpError(
                404 if isinstance(error, UnknownModelError) else 400, str(error), error.code or ""
            )
        case NexaMuxError():
            return HttpError(500, str(error), "")
    return HttpError(500, "The server failed unexpectedly; its log has the details.", "")
