"""PyTorch models as native functions. `torch.compile(model, backend="treadle")` needs no import."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    message = "This needs PyTorch: install Treadle with its extra, 'treadle[torch]'."
    raise ModuleNotFoundError(message, name="torch")

from treadle.torch._module import compile, dry_run
from treadle.torch._registry import converter
from treadle.torch._report import Report

__all__ = ["Report", "compile", "converter", "dry_run"]
