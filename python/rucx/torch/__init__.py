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
    # Before that, torch's C++ loses a Work that Python returns, and hangs in its wait.
    if torch.__version__ < "2.7":
        raise ImportError(
            f"rucx.torch needs torch 2.7 or later, not {torch.__version__}"
        )
    dist.Backend.register_backend(
        "rucx", ProcessGroupRucx, extended_api=True, devices=["cpu", "cuda"]
    )


register()
