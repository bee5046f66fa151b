"""The router's routes."""

import difflib
import functools
import time
from collections.abc import Callable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disagg_core.errors import Code, RequestError
from disagg_core.router_status import RouterStatus
from disagg_router.api import responses, tokens
from disagg_router.api.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from disagg_router.api.description import describe, errors, posted
from disagg_router.api.shapes import error_body, error_headers
from disagg_router.connection import read_body
from disagg_router.exchange import Exchange
from disagg_router.readiness import Readiness
from disagg_router.service import B, Service
from disagg_router.status import router_status
from disagg_router.text.vocabulary import Vocabulary
from disagg_router.workers.placement import Room

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="disagg", version="v1", redoc_url=None, redirect_slashes=False)
    app.openapi = functools.cache(lambda: describe(app))  # type: ignore[method-assign]
    dispatcher, pool, started = service.dispatcher, service.dispatcher.pool, int(time.time())
    served, readiness = dispatcher.settings.served_name, Readiness(time.monotonic())

    async def authorize(request: Request) -> None:
        service.authorize(request)

    async def answer(
        request: Request, kind: type[B], work: Callable[[B, Vocabulary, Room], bytes]
    ) -> Response:
        with service.bodies.share() as share:
            body = await service.work_on(await read_body(request, share), kind, work)
        return Response(body, media_type="application/json")

    keyed = [Depends(authorize)]  # an exchange checks for itself, so that a refusal is counted

    @app.post("/v1/completions", **posted(CompletionBody, responses.Completion, generates=True))
    async def completions(request: Request) -> Response:
        return Exchange(service, request, CompletionBody)

    @app.post("/v1/chat/completions", **posted(ChatBody, responses.ChatCompletion, generates=True))
    async def chat_completions(request: Request) -> Response:
        return Exchange(service, request, ChatBody)

    @app.post("/tokenize", dependencies=keyed, **posted(TokenizeBody, responses.Tokens))
    async def tokenize(request: Request) -> Response:
        return await answer(request, TokenizeBody, tokens.tokenize)

    @app.post("/detokenize", dependencies=keyed, **posted(DetokenizeBody, responses.Text))
    async def detokenize(request: Request) -> Response:
        return await answer(request, DetokenizeBody, tokens.detokenize)

    @app.post("/v1/requests/{request_id:path}/cancel", dependencies=keyed, responses=errors(401, 404))
    async def cancel(request_id: str) -> responses.Cancellation:
        """By response id or `X-Request-Id`."""
        here = [exchange for exchange in service.exchanges if request_id in (exchange.id, exchange.label)]
        for exchange in here:
            exchange.stop()
        # A label may be on other routers' requests too.
        if not (await pool.cancel(request_id) or here):
            raise RequestError(Code.REQUEST_NOT_FOUND, f"No running request has the id {request_id!r:.300}.")
        return responses.Cancellation(id=request_id, cancelled=True)

    @app.get("/v1/models", dependencies=keyed, responses=errors(401))
    async def models() -> responses.Models:
        return responses.Models(data=[await model(served)])

    @app.get("/v1/models/{name:path}", dependencies=keyed, responses=errors(401, 404))
    async def model(name: str) -> responses.Model:
        service.check_model(name)
        longest = max((worker.model.max_length for worker in pool.workers if worker.serving), default=None)
        return responses.Model(id=name, created=started, max_model_len=longest)

    @app.get("/health", responses=errors(503))
    async def health() -> dict[str, bool]:
        """200 only while a request can be served."""
        dispatcher.room()
        return {"ready": True}

    @app.get("/live", response_class=Response)
    async def live() -> Response:
        return Response()

    @app.get("/ready", include_in_schema=False)
    async def ready() -> Response:
        usable = bool(dispatcher.placement.usable(pool.workers))
        return Response(status_code=200 if readiness.check(usable, pool.outlook(), time.monotonic()) else 503)

    @app.get("/status", response_model=RouterStatus)
    async def status() -> Response:
        return Response(router_status(service).model_dump_json(), media_type="application/json")

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        page = service.metrics.exposition(
            len(service.exchanges), dispatcher.queued, service.preparing, pool.workers
        )
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return JSONResponse(error_body(error), error.code.http_status, error_headers(error))

    @app.exception_handler(ClientDisconnect)
    async def nobody_to_tell(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        path = request.url.path[:200]
        allowed = (error.headers or {}).get("Allow")
        remedy = f"It takes {allowed}." if allowed else _directions(path, list(app.openapi()["paths"]))
        problem = f"{error.detail}: {request.method} {path}. {remedy}"
        return JSONResponse(
            error_body(RequestError(Code.INVALID_REQUEST, problem)), error.status_code, error.headers
        )

    return app


def _directions(path: str, routes: list[str]) -> str:
    """For a path that is no route."""
    if path.rstrip("/") in routes:
        return "Leave out the last slash."
    if any(path.startswith(f"{route}/") for route in _OPENAI_ROUTES):
        return "A client's base URL must end at /v1."
    if nearest := difflib.get_close_matches(path, routes, n=1, cutoff=0.75):
        return f"Did you mean {nearest[0]}?"
    return f"Of OpenAI's API, disagg has {', '.join(_OPENAI_ROUTES)}."
