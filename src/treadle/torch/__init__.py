"""PyTorch models as native functions. `torch.compile(model, backend="treadle")` needs no import."""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("torch") is None:
    from treadle.errors import how_to_install

    raise ModuleNotFoundError(f"This needs PyTorch. {how_to_install('torch')}", name="torch")

from treadle.torch import _converters  # The built-in ones come first, so that a later one wins.
from treadle.torch._quantize import quantize
from treadle.torch._registry import converter

__all__ = ["Report", "compile", "converter", "dry_run", "quantize"]

if TYPE_CHECKING:
    from treadle.torch._module import compile, dry_run
    from treadle.torch._report import Report
else:

    def __getattr__(name):
        """These import Dynamo, which `td.jit` does without."""
        if name not in __all__:
            raise AttributeError(f"module 'treadle.torch' has no attribute {name!r}")
        module = "_report" if name == "Report" else "_module"
        return getattr(importlib.import_module(f"treadle.torch.{module}"), name)

    def __dir__():
        return __all__
