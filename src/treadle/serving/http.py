"""A model as an HTTP service that speaks the Open Inference Protocol."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import importlib.metadata
import os
import re
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from treadle.errors import how_to_install

try:
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route
    from starlette.types import Receive, Scope, Send

    from treadle.serving import _metrics, _route
    from treadle.serving._endpoint import Endpoint
    from treadle.serving._generate import Generate
    from treadle.serving._infer import Infer
    from treadle.serving._server import run_server
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Serving over HTTP needs {error.name}. {how_to_install('serve')}", name=error.name
    ) from None

from treadle.serving._service import Service, log
from treadle.serving._stepper import Stepper
from treadle.serving._targets import default_name, load_target

__all__ = ["App", "app", "serve"]


def app(
    model: Any,
    *,
    name: str | None = None,
    example: Any = None,
    token: str | None = None,
    max_body: int = 32 << 20,
    max_elements: int = 8 << 20,
    max_compiles: int = 32,
    **options: Any,
) -> App:
    """The ASGI application that serves `model`. It closes the service when it shuts down.

    Args:
        model: A `Serving`, a `Stepper`, anything that `Serving` takes, or a target: the path of a
            saved file, `"module:attribute"` or `"file.py:attribute"`.
        name: The model's name in the routes. By default the target's, or "model".
        example: Arguments (an array, a tuple or a dict by name) to warm up with. Requests to a
            `Serving` must then have the same inputs, datatypes and ranks.
        token: A bearer token that every route but the health checks requires.
        max_body: The most bytes in a request.
        max_elements: The most elements in a request's tensors together.
        max_compiles: The most programs that a compiled function in the model may have. Requests
            that need one more are refused.
        options: Passed to `Serving`.
    """
    name = default_name(model) if name is None else name
    if not re.fullmatch(r"[^/{}]+", name):
        raise ValueError(f"A model's name cannot be empty or hold a slash or a brace: {name!r}.")
    if token == "":
        raise ValueError("The token is empty. To serve without one, leave it out.")
    if isinstance(model, str | os.PathLike):
        model = load_target(model)
    if isinstance(model, Service) and options:
        raise ValueError(
            f"The model is a {type(model).__name__} already, "
            f"so set {', '.join(options)} where it is made."
        )
    route: _route.Route[Any]
    if isinstance(model, Stepper):
        route = Generate(model, name, example, max_body, max_elements)
    else:
        route = Infer(Endpoint(model, name, example, options), max_body, max_elements)
    route.serving._max_compiles = max_compiles
    return App(route, token)


def serve(
    model: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    drain_timeout: float = 30.0,
    **options: Any,
) -> None:
    """Runs `app(model, **options)` under Granian until SIGTERM or Ctrl-C. Port 0 takes a free one.

    After the signal, requests that are under way have `drain_timeout` seconds to finish.
    """
    run_server(app(model, **options), host, port, drain_timeout)


class App(Starlette):
    """The application that `app` makes. `serving` is the `Serving` or `Stepper` behind it."""

    def __init__(self, route: _route.Route[Any], token: str | None) -> None:
        self.serving = route.serving
        self._route = route
        self._path = f"/v2/models/{route.model}/{route.name}"
        self._token = None if token is None else token.encode()
        self._warming: asyncio.Future[None] | None = None
        checks = [Route("/v2/health/live", self._live), Route("/v2/health/ready", self._ready)]
        routes = [Route("/v2", self._describe_server), Route("/metrics", self._metrics)]
        for model in (f"/v2/models/{route.model}", f"/v2/models/{route.model}/versions/1"):
            checks.append(Route(f"{model}/ready", self._ready))
            routes.append(Route(model, self._describe_model))
            routes.append(Route(f"{model}/{route.name}", route, methods=["POST"]))
            routes.append(Route(f"{model}/{route.name}_stream", route, methods=["POST"]))
        self._open_paths = {route.path for route in checks}
        super().__init__(
            routes=checks + routes,
            exception_handlers={HTTPException: self._no_route},
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(scope, receive, send)

    def _handle(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """`__call__` without a coroutine of its own, for a server that does not insist on one."""
        if scope["type"] == "http":
            if self._token is not None and not self._allows(scope, self._token):
                message = "This route needs the header 'Authorization: Bearer TOKEN'."
                return _route.refuse(send, 401, message, receive)
            # Starlette's routing would add a third to the cost of a small request.
            runs = scope["method"] == "POST" and scope["path"] == self._path
            if runs and not self.user_middleware:
                return self._route.__call__(scope, receive, send)
        return super().__call__(scope, receive, send)

    def _allows(self, scope: Scope, token: bytes) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token)

    def _warm_up(self) -> asyncio.Future[None]:
        """Starts the warm-up, the first time."""
        if self._warming is None:
            self._warming = asyncio.ensure_future(asyncio.to_thread(self._route.warm_up))
        return self._warming

    async def _drain(self, timeout: float) -> None:
        """Turns new requests away, and waits until those under way have had their responses."""
        self.serving._queue.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._route.in_flight or self.serving._queue.is_busy():
                    await asyncio.sleep(0.01)
        self.serving.close(0)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        def report(warming: asyncio.Future[None]) -> None:
            if not warming.cancelled() and (error := warming.exception()):
                log.error("The warm-up failed, so the model is not ready", exc_info=error)

        self._warm_up().add_done_callback(report)
        yield
        await self._drain(30.0)

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        warming = self._warm_up()  # a mounted application is never told that it has started
        ready = not self.serving._queue.closed and warming.done() and not warming.exception()
        return JSONResponse({"name": self._route.model, "ready": ready}, 200 if ready else 503)

    async def _describe_server(self, request: Request) -> Response:
        version = importlib.metadata.version("treadle")
        extensions = ["generate" if isinstance(self._route, Generate) else "binary_tensor_data"]
        return JSONResponse({"name": "treadle", "version": version, "extensions": extensions})

    async def _describe_model(self, request: Request) -> Response:
        return JSONResponse(self._route.metadata())

    async def _metrics(self, request: Request) -> Response:
        return Response(self._route.metrics.text(), media_type=_metrics.CONTENT_TYPE)

    async def _no_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{error.detail}. To run the model here, POST to {self._path}."
        return JSONResponse({"error": message}, error.status_code, error.headers)
