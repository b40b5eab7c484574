"""Results that are the filled part of a buffer, as `kept[:count]` is.

The buffer becomes the result, so that it is built where the caller gets it, and is cut afterwards.
"""

from __future__ import annotations

from treadle.backends.artifact import Job
from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.dtypes import Array
from treadle.graph.ir import Block
from treadle.graph.window import Window
from treadle.lower.abi import is_early


def with_whole_buffers(job: Job) -> tuple[Job, dict[int, int]]:
    """The job with more results, and for each buffer's position that of its length."""
    graph, lengths = job.graph, dict[int, int]()
    results = list(graph.results)
    with building(alone=True) as extra:
        for k, result in enumerate(graph.results):
            buffer, window = ops.unview(result)
            if is_early(result, graph) or not is_early(buffer, graph) or not buffer.shape:
                continue
            is_start = window == Window.whole(buffer.shape).slice(0, 0, result.shape[0])
            if is_start and buffer.made_by(ops.LOOP) and buffer not in results:
                results[k], lengths[k] = buffer, len(results)
                results.append(ops.size_value(result.shape[0]))
    whole = Block(graph.inputs, graph.nodes + extra.nodes, results)
    return job._replace(graph=whole) if lengths else job, lengths


def trimmed(buffer: Array, length: Array) -> Array:
    """A small part is copied, so that it does not keep the rest alive."""
    part = buffer[: int(length)]
    return part if 2 * len(part) >= len(buffer) else part.copy()
