"""The router's routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from disagg_core.errors import Code, RequestError
from disagg_router.api.bodies import ChatBody, CompletionBody
from disagg_router.api.shapes import Json, error_body, error_headers
from disagg_router.exchange import Exchange, Service
from disagg_router.status import router_status


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="disagg", openapi_url=None, redirect_slashes=False)
    dispatcher, pool, started = service.dispatcher, service.dispatcher.pool, int(time.time())
    served = dispatcher.settings.served_name

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return Exchange(service, request, CompletionBody)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return Exchange(service, request, ChatBody)

    @app.post("/v1/requests/{request_id:path}/cancel")
    async def cancel(request_id: str) -> Json:
        here = [exchange for exchange in service.exchanges if request_id in (exchange.id, exchange.label)]
        for exchange in here:
            exchange.stop()
        # A label may be on other routers' requests too.
        if not (await pool.cancel(request_id) or here):
            raise RequestError(Code.REQUEST_NOT_FOUND, f"No running request has the id {request_id!r:.300}.")
        return {"id": request_id, "cancelled": True}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(served)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name != served:
            raise RequestError(Code.MODEL_NOT_FOUND, f"The model {name!r:.200} is not served here.", "model")
        longest = max((worker.model.max_length for worker in pool.workers if worker.serving), default=None)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "disagg",
            "max_model_len": longest,
        }

    @app.get("/health")
    async def health() -> Json:
        dispatcher.room()
        return {"ready": True}

    @app.get("/live")
    async def live() -> Response:
        return Response()

    @app.get("/status")
    async def status() -> Response:
        return Response(
            router_status(dispatcher, len(service.exchanges)).model_dump_json(), media_type="application/json"
        )

    @app.get("/metrics")
    async def metrics() -> Response:
        service.metrics.in_flight.set(len(service.exchanges))
        service.metrics.queued.set(dispatcher.queued)
        for role in ("ctx", "gen"):
            serving = sum(worker.serving and worker.status.role == role for worker in pool.workers)
            service.metrics.workers.labels(role).set(serving)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return JSONResponse(error_body(error), error.code.http_status, error_headers(error))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        problem = f"{error.detail}: {request.method} {request.url.path[:200]}. The API is under /v1."
        return JSONResponse(
            error_body(RequestError(Code.INVALID_REQUEST, problem)), error.status_code, error.headers
        )

    return app
