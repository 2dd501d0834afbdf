"""What passes on Gloo in PyTorch's own tests passes on rucx. See upstream.py."""

import subprocess
import sys
from pathlib import Path

import pytest

# What passes with the torch of the peers, by the number of ranks.
MIN_PASSED = {2: 100, 3: 124}


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_pytorchs_distributed_test(size, pytestconfig):
    command = [
        sys.executable,
        Path(__file__).with_name("upstream.py"),
        f"--ranks={size}",
        f"--min-passed={MIN_PASSED[size]}",
    ]
    command += ["--whole-control"] if pytestconfig.getoption("--full") else []
    subprocess.run(command, check=True)
