import threading

import pytest


class Doubler:
    """A model that doubles its input, keeps its batches, refuses 13, and can be held up."""

    def __init__(self):
        self.batches = []
        self.entered = threading.Semaphore(0)
        self.open = threading.Event()
        self.open.set()

    def __call__(self, x):
        self.batches.append(x.copy())
        self.entered.release()
        assert self.open.wait(60)
        if (x == 13).any():
            raise ValueError("unlucky")
        return x * 2

    def occupy(self, serving, rows=(0,)):
        """Keeps a partition busy until `open` is set, so that later requests wait together."""
        self.open.clear()
        while self.entered.acquire(blocking=False):
            pass
        future = serving.submit(list(rows))
        assert self.entered.acquire(timeout=60)
        return future

    def sizes(self):
        return [len(batch) for batch in self.batches]


@pytest.fixture
def model():
    doubler = Doubler()
    yield doubler
    doubler.open.set()
