"""Arrays on a GPU: real ones under `make test-gpu`, and otherwise those of `pretend_gpu`."""

import pytest
from gpus import HAS_GPU

from treadle.backends.cuda.host import driver

STREAM = 77


@pytest.fixture
def pretend():
    import pretend_gpu

    if HAS_GPU or pretend_gpu.has_driver():
        pytest.skip("the bindings would reach a real driver")
    return pretend_gpu


@pytest.fixture
def library(pretend, monkeypatch, tmp_path):
    """The stand-in for the driver."""
    driver._gpu.cache_clear()
    yield (made := pretend.install_driver(monkeypatch, tmp_path))
    assert not made.contexts and not any(made.queues.values())


@pytest.fixture
def cupy(request, monkeypatch):
    if HAS_GPU:
        return pytest.importorskip("cupy")
    request.getfixturevalue("library")
    return request.getfixturevalue("pretend").install_cupy(monkeypatch, STREAM)


@pytest.fixture
def cuda_tensors(request, monkeypatch):
    torch = pytest.importorskip("torch")
    if HAS_GPU:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        return
    if torch.version.cuda:
        pytest.skip("only the CPU build can be given a stand-in")
    request.getfixturevalue("library")
    with request.getfixturevalue("pretend").cuda_tensors(monkeypatch, STREAM):
        yield
