"""Runs the two sides of a benchmark in a new network namespace that holds only loopback."""

import argparse
import ctypes
import fcntl
import multiprocessing
import os
import socket
import struct
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

Side = Callable[[argparse.Namespace, Connection], None]


def _isolate_network() -> None:
    new_user, new_network, set_flags, up = 0x10000000, 0x40000000, 0x8914, 1
    uid, gid = os.geteuid(), os.getegid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(new_network | (new_user if uid else 0)):
        sys.exit(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def run_pair(initiator: Side, target: Side, args: argparse.Namespace) -> None:
    """Each side gets `args` and a pipe to the other. They share `args.cpus`, if that is set."""
    _isolate_network()
    if args.cpus:
        os.sched_setaffinity(0, args.cpus)

    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    sides = [
        context.Process(target=initiator, args=(args, near)),
        context.Process(target=target, args=(args, far)),
    ]
    for side in sides:
        side.start()
    near.close()
    far.close()
    for side, patience in zip(sides, (args.seconds + 50, 5)):
        side.join(patience)
        side.kill()
        side.join()
    if any(side.exitcode for side in sides):
        sys.exit(
            f"the initiator exited with {sides[0].exitcode}, and the target with {sides[1].exitcode}"
        )
