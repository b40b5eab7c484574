"""PyTorch models as native functions. `torch.compile(model, backend="treadle")` needs no import."""

from treadle.torch._module import compile, dry_run
from treadle.torch._registry import converter
from treadle.torch._report import Report

__all__ = ["Report", "compile", "converter", "dry_run"]
