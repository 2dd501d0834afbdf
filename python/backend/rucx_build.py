"""The build back end: maturin's, but the package also gets the `rucx` command and libucp.so.0.

They go in the package's own folder. In the environment's `lib`, the library would replace UCX's
for every program.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, prepare_metadata_for_build_wheel

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "prepare_metadata_for_build_wheel",
]

PACKAGE = Path("python/rucx")
# Each file by its name in Cargo's output, with its place in the package.
PLACES = {"rucx": "bin/rucx", "libucp.so": "lib/libucp.so.0"}

Settings = Mapping[str, Any] | None

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
if shutil.which("cargo") is None:
    sys.exit(
        "Building rucx needs Rust, and `cargo` is not on PATH; see https://rustup.rs"
    )


def _build_programs(settings: Settings) -> None:
    """Builds them with the profile and for the target that maturin is given."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(settings))

    command = ["cargo", "build", "--locked", "--profile", options.profile]
    command += ["--target", options.target] if options.target else []
    command += ["--package", "rucx", "--package", "rucx-capi", "--bin", "rucx", "--lib"]
    command += ["--message-format", "json-render-diagnostics"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    messages = [json.loads(line) for line in output.splitlines()]
    built = {
        Path(path).name: path for it in messages for path in it.get("filenames", [])
    }
    for name, place in PLACES.items():
        destination = PACKAGE / place
        destination.parent.mkdir(exist_ok=True)
        # Writing over a file that is running would crash its users.
        destination.unlink(missing_ok=True)
        shutil.copy(built[name], destination)


def build_wheel(
    wheel_directory: str,
    config_settings: Settings = None,
    metadata_directory: str | None = None,
) -> str:
    _build_programs(config_settings)
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings = None,
    metadata_directory: str | None = None,
) -> str:
    _build_programs(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)
