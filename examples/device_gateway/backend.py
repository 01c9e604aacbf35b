"""A stand-in for the service that stores readings. It prints each batch, and confirms it."""

import asyncio
import sys
from contextlib import suppress

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed


async def store(link: ServerConnection) -> None:
    with suppress(ConnectionClosed):
        while True:
            print(await link.recv(decode=True), flush=True)
            await link.send("stored")


async def main(port: str = "8001") -> None:
    async with serve(store, "127.0.0.1", int(port)) as server:
        await server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
