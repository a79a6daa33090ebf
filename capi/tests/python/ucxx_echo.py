"""UCXX echoes tagged and active messages through a listener. The argument is `server` or `client`."""

import asyncio
import sys

import numpy as np
import ucxx

PORT = 13337
SIZES = [1, 1000, 70_000, 5_000_000]


async def server():
    done = asyncio.Event()

    async def echo(endpoint):
        for size in SIZES:
            message = np.empty(size, dtype=np.uint8)
            await endpoint.recv(message)
            await endpoint.send(message)
            await endpoint.am_send(await endpoint.am_recv())
        assert await endpoint.recv_obj() == b"the end"
        done.set()

    listener = ucxx.create_listener(echo, PORT)
    await done.wait()
    listener.close()


async def client():
    endpoint = await ucxx.create_endpoint("127.0.0.1", PORT)
    for size in SIZES:
        sent = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
        received = np.zeros_like(sent)
        await endpoint.send(sent)
        await endpoint.recv(received)
        assert np.array_equal(received, sent)
        await endpoint.am_send(sent)
        assert bytes(await endpoint.am_recv()) == sent.tobytes()
    await endpoint.send_obj(b"the end")
    await endpoint.close()


if __name__ == "__main__":
    asyncio.run({"server": server, "client": client}[sys.argv[1]]())
    ucxx.reset()
