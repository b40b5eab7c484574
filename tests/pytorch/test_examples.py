"""The examples check their own results against plain loops."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["torch_decoder", "torch_mamba"])
def test_an_example_is_one_native_call(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("1 native call, 1 compile\n")
