"""The docstrings, and the programs in the manual."""

import inspect
import re
from pathlib import Path

import pytest
from support import run_script

import rucx

ROOT = Path(__file__).parents[3]


def programs():
    """Each block of Python, but for those of the torch back end, which need a launcher."""
    for page in ["README.md", "docs/python.md"]:
        for section in re.split(
            r"^##+ ", (ROOT / page).read_text(), flags=re.MULTILINE
        ):
            for block in re.findall(
                r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE
            ):
                if "torch.distributed" not in block and "dist." not in block:
                    yield pytest.param(block, id=f"{page}: {section.splitlines()[0]}")


@pytest.mark.parametrize("program", list(programs()))
def test_a_program_of_the_manual_runs(program):
    assert "assert " in program
    run_script(program)


def test_everything_public_has_a_docstring():
    for name in set(rucx.__all__) - {"__version__"}:
        item = getattr(rucx, name)
        members = [it for key, it in vars(item).items() if not key.startswith("_")]
        assert [it for it in [item, *members] if not inspect.getdoc(it)] == []
