"""Prints a NIXL agent's metadata in hexadecimal. Given some, checks that it is refused, and that
the agent can still read from one of its own kind."""

import sys

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config
from nixl_cu12._bindings import nixlBackendError


def agent(name, fill):
    made = nixl_agent(name, nixl_agent_config(enable_prog_thread=True))
    memory = np.full(64, fill, np.uint8)
    made.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    return made, memory


def main():
    prefill, source = agent(f"prefill{len(sys.argv)}", 7)
    if len(sys.argv) == 1:
        print(prefill.get_agent_metadata().hex())
        return
    decoder, copy = agent("decoder", 0)
    try:
        decoder.add_remote_agent(bytes.fromhex(sys.argv[1]))
    except nixlBackendError:
        print("refused")
    peer = decoder.add_remote_agent(prefill.get_agent_metadata())
    sides = [
        decoder.get_xfer_descs([(side.ctypes.data, side.nbytes, 0)], "DRAM")
        for side in (copy, source)
    ]
    request = decoder.initialize_xfer("READ", *sides, peer)
    state = decoder.transfer(request)
    while state == "PROC":
        state = decoder.check_xfer_state(request)
    request.release()
    assert state == "DONE" and (copy == 7).all(), state


main()
