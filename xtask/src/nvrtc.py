"""Prints the PTX of a CUDA source file: nvrtc.py SOURCE TARGET."""

import ctypes
import sys
from pathlib import Path

nvrtc = ctypes.CDLL("libnvrtc.so.12")


def read(program: ctypes.c_void_p, what: str) -> str:
    """The program's "PTX" or "ProgramLog"."""
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def main(source: str, target: str) -> None:
    program, code = ctypes.c_void_p(), Path(source).read_bytes()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), code, source.encode(), 0, None, None
    )
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
    array = (ctypes.c_char_p * len(options))(*options)
    if nvrtc.nvrtcCompileProgram(program, len(options), array) != 0:
        sys.exit(read(program, "ProgramLog"))
    print(read(program, "PTX"))


if __name__ == "__main__":
    main(*sys.argv[1:])
