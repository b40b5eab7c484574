"""Runs the application under Granian, in this process, so the model is loaded only once."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from granian.constants import Interfaces
from granian.log import LogLevels
from granian.server.embed.asyncio import Server

from treadle import system
from treadle.serving._service import log

if TYPE_CHECKING:
    from treadle.serving.http import App

# Past this many waiting requests Granian answers 503 itself. The model's own queue should fill
# first, since its refusals are in the metrics.
_MAX_WAITING = 16384


def run_server(app: App, host: str, port: int, drain_timeout: float) -> None:
    with asyncio.Runner(loop_factory=system.new_event_loop) as runner:
        try:
            runner.run(_run(app, *_free_address(host, port), drain_timeout))
        finally:
            app.serving.close(0)  # first, since closing the loop waits for the warm-up


def _free_address(host: str, port: int) -> tuple[str, int]:
    """Granian shares a port with whoever has it (SO_REUSEPORT), so see first that nobody does."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with socket.create_server(address[:2], family=family) as probe:
            bound = probe.getsockname()
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
    return bound[0], bound[1]


async def _run(app: App, host: str, port: int, drain_timeout: float) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        system.on_signal(asyncio.get_running_loop(), number, lambda: signals.put_nowait(None))
    server: Any = Server(
        app._handle,
        address=host,
        port=port,
        interface=Interfaces.ASGINL,
        websockets=False,
        backlog=4096,
        backpressure=_MAX_WAITING,
        log_level=LogLevels.error,
    )
    serving = asyncio.create_task(server.serve())

    async def start() -> None:
        await asyncio.shield(app._warm_up())
        gc.freeze()  # the model and the modules stay, so the collector need not visit them
        await _listening(host, port, serving)
        if app._token is None and not ipaddress.ip_address(host).is_loopback:
            log.warning("Anyone who can reach %s can use the model: it has no token.", host)
        log.info("Serving http://%s:%d%s", f"[{host}]" if ":" in host else host, port, app._path)
        await asyncio.shield(serving)

    async def finish() -> None:
        await app._drain(drain_timeout)
        server.stop()
        await serving  # which waits until the responses have left

    await _first_of(start(), signals.get())
    log.info("Finishing the requests that are under way")
    # A client that does not read can hold that up. The extra second is for the errors of the
    # requests that ran out of time.
    await _first_of(finish(), signals.get(), asyncio.sleep(drain_timeout + 1))
    for handler in logging.getLogger("_granian").handlers:
        handler.setLevel(logging.CRITICAL)  # it would log each request that is cut off as a crash


async def _first_of(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()


async def _listening(host: str, port: int, serving: asyncio.Task[None]) -> None:
    """Granian opens its socket on another thread, and does not say when."""
    while not serving.done():
        try:
            _, connection = await asyncio.open_connection(host, port)
        except ConnectionRefusedError:
            await asyncio.sleep(0.01)
        else:
            connection.close()
            return
