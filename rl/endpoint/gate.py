"""What every request passes before the app sees it: its key, its origin, the limits, and a watch on its client."""

import asyncio
import ipaddress
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import orjson
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lockstep.rl.endpoint.backend import Backend, FindBackend
from lockstep.rl.endpoint.errors import ApiError, as_api_error
from lockstep.rl.endpoint.limits import TEXT_REQUEST_BYTES, Limits

HOST = re.compile(r"\[?(.*?)\]?(:\d*)?")
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


@dataclass(frozen=True)
class Admission:
    """What the gate gives a route, as `request.state.admission`."""

    backend: Backend
    body: bytes
    count_as: Callable[[int], None]  # count the request as so many open ones, or raise


class Gate:
    """An ASGI middleware. It reads the whole body, and cancels the route when the client goes away."""

    def __init__(self, app: ASGIApp, find_backend: FindBackend, limits: Limits) -> None:
        self._app = app
        self._find_backend = find_backend
        self._limits = limits
        self._num_open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own_count = 0

        def count_as(count: int) -> None:
            nonlocal own_count
            limit = self._limits.max_open_requests
            if count > limit:
                raise ApiError(400, f"The server draws at most {limit} choices at a time. Ask for fewer.", param="n")
            if self._num_open + count - own_count > limit:
                raise ApiError(429, f"The server is at its {limit} open requests. Try again.", "rate_limit_exceeded")
            self._num_open += count - own_count
            own_count = count

        request = Request(scope, receive)
        backend = None
        try:
            backend = self._admit(request.headers)
            count_as(1)
            body = await self._read_body(request, count_as)
            least = own_count
            request.state.admission = Admission(backend, body, lambda count: count_as(max(count, least)))
            await self._run_while_connected(scope, receive, send)
        except ApiError as error:
            await error_response(error, backend)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._num_open -= own_count

    def _admit(self, headers: Headers) -> Backend:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        backend = self._find_backend(key.strip() if scheme.lower() == "bearer" else None)
        if backend is None:
            raise ApiError(401, "The API key is missing or wrong. Send it as a bearer token.", "invalid_api_key")
        # Any web page can make the user's browser call a loopback port, also under a name of the page's own.
        is_local = "origin" not in headers and _is_loopback(headers.get("host", ""))
        if not is_local and self._find_backend(None) is not None:
            raise ApiError(
                403,
                "Without a key, this server answers only at a loopback address or localhost, and no web page. "
                "Start it with LOCKSTEP_API_KEY.",
            )
        return backend

    async def _read_body(self, request: Request, count_as: Callable[[int], None]) -> bytes:
        """A large body counts as several requests, so that the limit on those bounds the server's memory."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._limits.client_timeout):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    body += chunk
                    if len(body) > TEXT_REQUEST_BYTES:
                        count_as(min(math.ceil(len(body) / TEXT_REQUEST_BYTES), self._limits.max_open_requests))
        except TimeoutError:
            raise ApiError(408, f"The request did not arrive in {self._limits.client_timeout:g} s.") from None
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if body and media_type.strip().lower() != "application/json":
            raise ApiError(415, "The request needs the header Content-Type: application/json.")
        return bytes(body)

    def _check_size(self, num_bytes: int) -> None:
        limit = self._limits.max_request_bytes
        if num_bytes > limit:
            raise ApiError(413, f"A request may have at most {limit} bytes.", "request_too_large")

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The body has been read, so all that is left to receive is the end of the connection or of the response."""
        answering = asyncio.ensure_future(self._app(scope, receive, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering.done():
            answering.result()


def error_response(error: Exception, backend: Backend | None) -> Response:
    told = as_api_error(error)
    if backend:
        backend.note_refusal(told)
    return Response(orjson.dumps(told.body()), told.status, ERROR_HEADERS.get(told.status), "application/json")


def _is_loopback(host_header: str) -> bool:
    parts = HOST.fullmatch(host_header)
    name = parts[1].lower() if parts else ""
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
