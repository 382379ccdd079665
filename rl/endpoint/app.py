"""The routes of the API."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.endpoint.backend import Backend, Call, FindBackend
from lockstep.rl.endpoint.calls import chat_call, text_call
from lockstep.rl.endpoint.errors import ApiError, as_api_error
from lockstep.rl.endpoint.gate import Admission, Gate, error_response
from lockstep.rl.endpoint.generation import Generation
from lockstep.rl.endpoint.limits import Limits
from lockstep.rl.endpoint.parameters import ChatParameters, Parameters, TextParameters
from lockstep.rl.endpoint.replies import ChatReply, Json, Reply, TextReply
from lockstep.rl.images.parts import has_image_parts

ROUTES = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"

_decoders = ThreadPoolExecutor(4, "images")  # few, since each may hold a large image's pixels


def create_app(find_backend: FindBackend, limits: Limits | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.limits = limits or Limits()
    app.add_middleware(Gate, find_backend=find_backend, limits=app.state.limits)
    created = int(time.time())

    def describe(model: str) -> Json:
        return {"id": model, "object": "model", "created": created, "owned_by": "lockstep"}

    @app.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        return await _complete(request.state.admission, ChatParameters, chat_call, ChatReply)

    @app.post("/v1/completions")
    async def complete_text(request: Request) -> Response:
        return await _complete(request.state.admission, TextParameters, text_call, TextReply)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return _json({"object": "list", "data": list(map(describe, request.state.admission.backend.models))})

    @app.get("/v1/models/{model:path}")
    async def get_model(request: Request, model: str) -> Response:
        return _json(describe(_served_model(request.state.admission.backend, model)))

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error, request.state.admission.backend)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return await refuse(request, ApiError(error.status_code, f"{error.detail}. This server has {ROUTES}."))

    return app


async def _complete[P: Parameters](
    admission: Admission, kind: type[P], to_call: Callable[[P, ChatFormat], Call], reply_kind: type[Reply]
) -> Response:
    backend = admission.backend
    try:
        parameters = kind.parse(_decoded(admission.body))
        model = _served_model(backend, parameters.model)
        if isinstance(parameters, ChatParameters) and any(map(has_image_parts, parameters.messages)):
            call = await asyncio.get_running_loop().run_in_executor(_decoders, to_call, parameters, backend.chat)
        else:
            call = to_call(parameters, backend.chat)
        admission.count_as(call.num_choices)
        generation = Generation(call, await backend.start(call))
        reply = reply_kind(parameters, model, generation)
        if parameters.stream:
            return _EventStream(_events(generation, reply))
        async with aclosing(generation.deltas(is_streamed=False)) as batches:
            return _json(reply.whole([delta async for batch in batches for delta in batch]))
    except Exception as error:
        return error_response(error, backend)


def _decoded(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"The request is not valid JSON: {error}") from None


def _served_model(backend: Backend, name: str | None) -> str:
    if name and name not in backend.models and not backend.accepts_any_model:
        message = f"There is no model {name!r:.100}. This server has {', '.join(backend.models)}."
        raise ApiError(404, message, "model_not_found", "model")
    return name or backend.models[0]


def _json(content: Json) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


async def _events(generation: Generation, reply: Reply) -> AsyncGenerator[bytes]:
    """Yield server-sent events, all that are ready in one write. The status has been sent, so an error is an event."""
    try:
        async with aclosing(generation.deltas(is_streamed=True)) as batches:
            async for batch in batches:
                if events := _as_events(reply.chunks(batch)):
                    yield events
        last = _as_events(reply.last_chunks())
    except Exception as error:
        last = _as_events([as_api_error(error).body()])
    yield last + b"data: [DONE]\n\n"


def _as_events(chunks: Iterable[Json]) -> bytes:
    """Some clients also split lines at these three, which JSON leaves as they are."""
    events = b"".join(b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks)
    for separator in () if events.isascii() else "\x85\u2028\u2029":
        events = events.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return events


class _EventStream(StreamingResponse):
    """The gate watches the client. Starlette would leave a cancelled stream's generator to the garbage collector."""

    def __init__(self, events: AsyncGenerator[bytes]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await self.stream_response(send)
