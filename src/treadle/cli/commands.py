"""The commands and their options."""

from __future__ import annotations

import contextlib
import enum
import importlib.metadata
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

import treadle
from treadle.backends import cache
from treadle.backends.cpu.host.threads import set_num_threads
from treadle.cli import arrays, describe
from treadle.saving.replay import SavedFunction
from treadle.serving._signature import Arguments, Signature, named_outputs
from treadle.serving._targets import default_name, load_target
from treadle.serving._tensors import Refusal

app = typer.Typer(
    help="Run, inspect, time and serve compiled NumPy and PyTorch functions.",
    epilog="Errors take one line. Set TREADLE_TRACEBACK=1 to see where they come from.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Target = Annotated[
    str,
    typer.Argument(help="A saved file, module:attribute or file.py:attribute.", metavar="TARGET"),
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        help="Files (.npy, .npz, .safetensors) or literals (0.5, [1,2]), in the parameters' order "
        "or as NAME=VALUE. The arrays of a .npz or .safetensors file go by their names.",
        metavar="[INPUT]...",
        show_default=False,
    ),
]
# So that a negative number is an input and not an unknown option.
_TAKES_INPUTS = {"ignore_unknown_options": True}


class Section(enum.StrEnum):
    summary = enum.auto()
    graph = enum.auto()
    optimized = enum.auto()
    loops = enum.auto()
    llvm = enum.auto()
    assembly = enum.auto()


class CacheAction(enum.StrEnum):
    info = enum.auto()
    clear = enum.auto()


def main() -> None:
    try:
        app(prog_name="treadle")
    except Exception as error:
        if os.environ.get("TREADLE_TRACEBACK") == "1":
            raise
        print(f"treadle: {_one_line(error)}", file=sys.stderr)
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"treadle {importlib.metadata.version('treadle')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_TAKES_INPUTS)
def run(
    target: Target,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Write the results to a .npy, .npz or .safetensors file."
        ),
    ] = None,
) -> None:
    """Compile a function, call it once, and print or write its results."""
    if output is not None and output.suffix not in arrays.FORMATS:
        raise ValueError(f"The output's name must end in one of {', '.join(arrays.FORMATS)}.")
    function, (args, kwargs) = _prepared(target, inputs)
    with _progress("Compiling and running"):
        outputs = named_outputs(function(*args, **kwargs))
    if output is not None:
        arrays.write_outputs(output, outputs)
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
        if output is None:
            print(np.array2string(array, separator=", "))


@app.command(context_settings=_TAKES_INPUTS)
def explain(
    target: Target,
    inputs: Inputs = None,
    show: Annotated[Section, typer.Option(help="The stage to print.")] = Section.summary,
    html: Annotated[Path | None, typer.Option(help="Write every stage to this web page.")] = None,
) -> None:
    """Show how a function is compiled for these inputs. A saved file needs none."""
    function = _compiled(target)
    args, kwargs = _arguments_or_example(function, inputs)
    with _progress("Compiling"):
        report = function.explain(*args, **kwargs)
        text = str(report) if show is Section.summary else getattr(report, show.value)
        if html is not None:
            html.write_text(report.html(), encoding="utf-8")
    print(text)


@app.command(context_settings=_TAKES_INPUTS)
def bench(
    target: Target,
    inputs: Inputs = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling.")] = 1.0,
    threads: Annotated[int | None, typer.Option(min=1, help="How many threads to use.")] = None,
) -> None:
    """Time a function's first call, which compiles it, and its later calls."""
    if threads is not None:
        set_num_threads(threads)
    function, (args, kwargs) = _prepared(target, inputs)

    def timed() -> float:
        start = time.perf_counter()
        function(*args, **kwargs)
        return time.perf_counter() - start

    with _progress("Compiling"):
        first = timed()
    with _progress("Timing"):
        stop, times = time.perf_counter() + seconds, [timed()]
        while time.perf_counter() < stop:
            times.append(timed())
    _print_table(
        {
            "first call": _duration(first),
            "median": _duration(statistics.median(times)),
            "fastest": _duration(min(times)),
            "slowest": _duration(max(times)),
            "calls": len(times),
        }
    )


@app.command(context_settings=_TAKES_INPUTS)
def export(
    target: Target,
    output: Annotated[Path, typer.Option("--output", "-o", help="Write OUTPUT.o and OUTPUT.h.")],
    inputs: Inputs = None,
    name: Annotated[
        str | None, typer.Option(help="The C function's name, if not that of the files.")
    ] = None,
    cpu: Annotated[
        str | None,
        typer.Option(help="x86-64, x86-64-v2, x86-64-v3, x86-64-v4, aarch64 or native."),
    ] = None,
) -> None:
    """Write a function as an object file and a header for C. A saved file needs no inputs."""
    from treadle.saving.export import export_call

    function = _compiled(target)
    args, kwargs = _arguments_or_example(function, inputs)
    with _progress("Compiling"):
        export_call(output, function, args, kwargs, name, cpu)


def _arguments_or_example(function: Any, inputs: list[str] | None) -> Arguments:
    if isinstance(function, SavedFunction) and not inputs:
        return (), function._example()
    return arrays.read_arguments(function, inputs or [])


def _option(text: str, default: object, **settings: Any) -> Any:
    """An option that is None unless given, so that its default stays where it is defined."""
    return typer.Option(help=f"{text}  [default: {default}]", show_default=False, **settings)


@app.command()
def serve(
    target: Target,
    name: Annotated[str | None, _option("The model's name in the routes.", "the target's")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    batch_size: Annotated[int | None, _option("The most rows in a batch.", 32, min=1)] = None,
    batch_timeout: Annotated[
        float | None, _option("Seconds that a batch waits to fill.", 0, min=0)
    ] = None,
    partitions: Annotated[int | None, _option("Batches that run at once.", 1, min=1)] = None,
    pad: Annotated[bool, typer.Option("--pad", help="Fill each batch to its full size.")] = False,
    max_queue: Annotated[int | None, _option("Requests that may wait.", 4096, min=1)] = None,
    hook: Annotated[
        list[str] | None,
        typer.Option(help="A hook whose values are streamed. May be repeated.", metavar="NAME"),
    ] = None,
    example: Annotated[
        list[str] | None,
        typer.Option(
            help="An input, as for `run`, to warm up with and fix types. May be repeated.",
            metavar="INPUT",
        ),
    ] = None,
    token: Annotated[
        str | None, typer.Option(envvar="TREADLE_TOKEN", help="Require this bearer token.")
    ] = None,
    max_body: Annotated[int | None, _option("Bytes in a request.", "32 MiB", min=1)] = None,
    max_elements: Annotated[int | None, _option("Elements in a request.", 8 << 20, min=1)] = None,
    max_compiles: Annotated[
        int | None, _option("Programs that a compiled function may have.", 32, min=1)
    ] = None,
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to finish open requests after SIGTERM.")
    ] = 30.0,
) -> None:
    """Serve a model over HTTP (the Open Inference Protocol), batching its requests.

    TARGET is any callable whose rows, on axis 0, are independent, a Serving or a Stepper.
    """
    from treadle.serving import http  # needs an extra, which the other commands do not

    log = logging.getLogger("treadle.serving")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    with _progress(f"Loading {target}"):
        model = load_target(target)
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "batch_timeout": batch_timeout,
        "partitions": partitions,
        "pad": pad or None,
        "max_queue": max_queue,
        "hooks": hook or None,
        "token": token,
        "max_body": max_body,
        "max_elements": max_elements,
        "max_compiles": max_compiles,
    }
    if example:
        if not callable(model):
            raise ValueError("--example needs a TARGET that is a function.")
        signature = Signature(model)
        options["example"] = signature.nest(arrays.read_inputs(signature, example))
    given = {key: value for key, value in options.items() if value is not None}
    name = default_name(target) if name is None else name
    http.serve(model, name=name, host=host, port=port, drain_timeout=drain_timeout, **given)


@app.command("cache")
def show_cache(
    action: Annotated[
        CacheAction, typer.Argument(help="`clear` removes every entry.", metavar="[info|clear]")
    ] = CacheAction.info,
) -> None:
    """Show or clear the disk cache of machine code. TREADLE_CACHE_DIR moves it."""
    if action is CacheAction.clear:
        cache.trim(-1)
    sizes = [status.st_size for _, status in cache.entries()]
    size = f"{sum(sizes) / 2**20:.1f} MiB of {cache.LIMIT_BYTES >> 20} MiB"
    _print_table({"folder": cache.directory(), "entries": len(sizes), "size": size})


@app.command()
def info(
    file: Annotated[Path | None, typer.Argument(help="A saved file.", metavar="[FILE]")] = None,
) -> None:
    """Describe a saved file, or without one, this installation and its processor."""
    if file is None:
        _print_table(describe.installation())
        return
    with _progress(f"Loading {file}"):
        function = treadle.load(file)
    _print_table(describe.saved(function))


def _compiled(target: str) -> Any:
    with _progress(f"Loading {target}"):
        function = load_target(target)
    if not callable(function):
        raise TypeError(f"{target} is a {type(function).__name__}, not a function.")
    return function if hasattr(function, "explain") else treadle.jit(function)


def _prepared(target: str, inputs: list[str] | None) -> tuple[Callable[..., Any], Arguments]:
    function = _compiled(target)
    return function, arrays.read_arguments(function, inputs or [])


def _progress(text: str) -> contextlib.AbstractContextManager[object]:
    """A spinner, on a terminal only."""
    console = Console(stderr=True, markup=False)
    return console.status(text) if console.is_terminal else contextlib.nullcontext()


def _print_table(rows: dict[str, object]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}")


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"


def _one_line(error: Exception) -> str:
    text = " ".join(line.strip() for line in str(error).splitlines())
    if (
        isinstance(error, treadle.TreadleError | Refusal | OSError | ValueError | ImportError)
        and text
    ):
        return text
    return f"{type(error).__name__}: {text}"
