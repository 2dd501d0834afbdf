"""The option --full, without which the long tests are left out, and the mark `gpu`."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        long = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=long)
        items[:] = [item for item in items if item not in long]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and torch.cuda.device_count() == 0:
        pytest.skip("PyTorch sees no GPU; needs hardware: an NVIDIA GPU")
