"""The back end "rucx" of `torch.distributed`. Importing this module registers it.

    import rucx.torch
    torch.distributed.init_process_group(backend="rucx")

Releases of torch that look for back ends among the installed packages need no import.
"""

import torch
import torch.distributed as dist

from rucx.torch._group import ProcessGroupRucx

__all__ = ["ProcessGroupRucx", "register"]


def register() -> None:
    """Registers the back end. It is safe to call this again."""
    # Before that, C++ does not keep a Work of Python's alive, and DDP would crash.
    if torch.__version__ < "2.6":
        raise ImportError(
            f"rucx.torch needs torch 2.6 or later, not {torch.__version__}"
        )
    dist.Backend.register_backend(
        "rucx", ProcessGroupRucx, extended_api=True, devices=["cpu", "cuda"]
    )


register()
