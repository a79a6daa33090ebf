"""NIXL writes and reads blocks between two processes, as a KV cache's transfer does."""

import multiprocessing
import time

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config

SIZES = [1, 4096, 70_000, 1 << 20] * 16
OFFSETS = np.cumsum([0, *SIZES]).tolist()


def pattern(seed):
    return np.random.default_rng(seed).integers(256, size=OFFSETS[-1], dtype=np.uint8)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def side(name, pipe):
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    memory = pattern(1 if name == "target" else 2)
    registered = agent.register_memory([(memory.ctypes.data, memory.size, 0, "")], "DRAM")
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    metadata, remote = pipe.recv()
    peer = agent.add_remote_agent(metadata)

    def blocks(start):
        return agent.get_xfer_descs([(start + at, size, 0) for at, size in zip(OFFSETS, SIZES)], "DRAM")

    def move(operation):
        handle = agent.initialize_xfer(operation, blocks(memory.ctypes.data), blocks(remote), peer, operation.encode())
        assert agent.transfer(handle) != "ERR"
        until(lambda: agent.check_xfer_state(handle) == "DONE")
        agent.release_xfer_handle(handle)

    if name == "target":
        heard = []
        until(lambda: heard.extend(agent.get_new_notifs().get("initiator", [])) or len(heard) == 2)
        assert heard == [b"READ", b"WRITE"]
        assert np.array_equal(memory, pattern(3))
    else:
        move("READ")
        assert np.array_equal(memory, pattern(1))
        memory[:] = pattern(3)
        move("WRITE")
    pipe.send("done")
    pipe.recv()
    agent.remove_remote_agent(peer)
    agent.deregister_memory(registered)


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    sides = [spawn.Process(target=side, args=args) for args in zip(["target", "initiator"], spawn.Pipe())]
    for process in sides:
        process.start()
    for process in sides:
        process.join()
    assert [process.exitcode for process in sides] == [0, 0]
