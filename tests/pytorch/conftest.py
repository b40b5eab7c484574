import pytest
import torch

from treadle.torch import _registry


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    """No test sees another's compiled graphs, converters or random numbers."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(_registry, "_TABLE", dict(_registry._TABLE))
