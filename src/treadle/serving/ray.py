"""The HTTP service as a Ray Serve application. Ray routes, scales and restarts the replicas."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import how_to_install

try:
    from ray import serve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Serving on Ray needs {error.name}. {how_to_install('ray')}", name=error.name
    ) from None

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from treadle.serving import Event, Serving, Stepper, http
from treadle.serving._pacing import Pacer
from treadle.serving._targets import default_name
from treadle.tracing import trees

__all__ = ["app"]


def app(
    model: Any,
    *,
    name: str | None = None,
    num_replicas: int | str | None = None,
    autoscaling_config: Mapping[str, Any] | None = None,
    ray_actor_options: Mapping[str, Any] | None = None,
    deployment: Mapping[str, Any] | None = None,
    **options: Any,
) -> serve.Application:
    """An application for `ray.serve.run`, with one service of `model` in each replica.

    It answers the routes of `treadle.serving.http.app`. Its handle has the methods `run`,
    `stream` and `stats`.

    Args:
        model: A target, which each replica loads for itself, or a callable (or a dict of them)
            that Ray can pickle. Of a `Stepper`, each replica makes its own with the same arguments.
        name: The model's name in the routes, and the deployment's.
        num_replicas: As in `ray.serve.deployment`; so are the next two.
        deployment: Any other arguments of `ray.serve.deployment`.
        options: Passed to `treadle.serving.http.app`, and from there to `Serving`.
    """
    if isinstance(model, Serving):
        raise TypeError(
            "A Serving's threads cannot be sent to a replica. Pass its model and options, "
            "or name it as 'module:attribute'."
        )
    name = default_name(model) if name is None else name
    # Ray's own default lets a replica see so few requests at once that no batch could fill.
    at_once = 2 * options.get("batch_size", 32) * options.get("partitions", 1)
    max_queue = options.get("max_queue", 4096)
    if isinstance(model, Stepper):
        at_once, max_queue = 2 * model._options["slots"], model._options["max_queue"]
        model = _StepperRecipe(model._start, model._step, model._options)
    settings = {
        "name": name,
        "num_replicas": num_replicas,
        "autoscaling_config": autoscaling_config,
        "ray_actor_options": ray_actor_options,
        "max_ongoing_requests": at_once,
        "max_queued_requests": max_queue,
    }
    given = {key: value for key, value in settings.items() if value is not None}
    replicas: Callable[..., Any] = serve.deployment(**given | dict(deployment or {}))
    application: serve.Application = replicas(_Replica).bind(model, name, options)
    return application


@dataclass
class _StepperRecipe:
    start: Callable[..., Any]
    step: Callable[..., Any]
    options: dict[str, Any]


class _Replica:
    async def __init__(self, model: Any, name: str, options: dict[str, Any]) -> None:  # type: ignore[misc]
        if isinstance(model, _StepperRecipe):
            model = Stepper(model.start, model.step, **model.options)
        self._app = http.app(model, name=name, **options)
        # Ray sends no requests until this returns.
        await self._app._warm_up()

    async def __call__(self, request: Request) -> Response:
        return _Delegate(self._app)

    async def run(self, *args: Any, **kwargs: Any) -> Any:
        return await self._app.serving.arun(*args, **kwargs)

    async def stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Event]:
        pacer = Pacer()
        with self._app.serving.astream(*args, **kwargs) as events:
            async for event in events:
                yield await pacer.paced(event, sum(map(_size, trees.flatten(event.value)[0])))

    async def stats(self) -> dict[str, int]:
        return self._app.serving.stats()

    async def __del__(self) -> None:  # Ray awaits this when it stops a replica
        if hasattr(self, "_app"):
            await self._app._drain(30.0)


class _Delegate(Response):
    """Ray runs a `Response` as an ASGI application, so this one hands it the whole request."""

    def __init__(self, application: http.App) -> None:
        super().__init__()
        self._application = application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pacer = Pacer()

        async def send_paced(message: Message) -> None:
            if message.get("more_body"):
                message = await pacer.paced(message, len(message["body"]))
            await send(message)

        await self._application(scope, receive, send_paced)


def _size(leaf: Any) -> int:
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:
        return sum(map(sys.getsizeof, leaf.flat))
    return getattr(leaf, "nbytes", None) or sys.getsizeof(leaf)
