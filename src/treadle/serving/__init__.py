"""Batches many callers' requests for one model: whole calls, or the steps of a recurrence.

`treadle.serving.http` puts a service behind HTTP, and `treadle.serving.ray` on a cluster.
"""

from treadle.serving._queue import Closed, Overloaded
from treadle.serving._serving import Serving
from treadle.serving._stepper import Stepper
from treadle.serving._streams import Event, Stream

__all__ = ["Closed", "Event", "Overloaded", "Serving", "Stepper", "Stream"]
