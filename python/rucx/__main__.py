"""The `rucx` command. It lies in this package, beside the libucp.so.0 that `rucx exec` preloads."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    """Replaces this process with the command."""
    command = str(Path(__file__).parent / "bin" / "rucx")
    # Python ignores these, and the programs that the command starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command, [command, *sys.argv[1:]])
    except OSError as error:
        sys.exit(
            f"rucx: cannot start {command}: {error.strerror}; install rucx with pip"
        )


if __name__ == "__main__":
    main()
