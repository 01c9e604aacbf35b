"""Four supervised fetchers crawl a local site, which drops two connections on the way."""

import asyncio
import logging
import re
from functools import partial

from regrow import Actor, ActorCrashed, Budget, BudgetExceeded, Pool, Rejected, Runtime

PAGES = 30


class Missing(Rejected):
    """An expected answer, so it restarts nobody."""


class Fetcher(Actor, budget=Budget(time=10)):
    def __init__(self, port: int) -> None:
        self.port = port

    async def links(self, path: str) -> list[str]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")  # a dropped connection crashes it here
            if head.split()[1] == b"404":
                raise Missing(path)
            return re.findall(r'href="([^"]+)"', (await reader.read()).decode())
        finally:
            writer.close()


async def crawl(runtime: Runtime) -> set[str]:
    fetchers = runtime.ref(Fetcher, "/fetchers")
    seen, fetched = {"/1"}, set()

    async def visit(path: str, tries: int = 3) -> None:
        try:
            links = await fetchers.ask(Fetcher.links, path)
        except Missing:
            print(f"{path} is a broken link")
        except (ActorCrashed, BudgetExceeded) as crash:
            print(f"{path} failed with {type(crash.__cause__).__name__}")
            if tries > 1:
                await visit(path, tries - 1)
        else:
            fetched.add(path)
            for link in set(links) - seen:
                seen.add(link)
                visits.create_task(visit(link))

    async with asyncio.TaskGroup() as visits:
        visits.create_task(visit("/1"))
    return fetched


async def site(flaky: set[int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Page n links to pages 2n and 2n + 1. The last link is broken."""
    page = int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
    if page in flaky:
        flaky.remove(page)
    elif page > PAGES:
        writer.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
    else:
        links = [f'<a href="/{n}">{n}</a>' for n in (1, 2 * page, 2 * page + 1) if n <= PAGES + 1]
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n{''.join(links)}".encode())
    writer.close()


async def main() -> None:
    logging.getLogger("regrow").setLevel(logging.CRITICAL)  # each crash is logged with its stack
    async with await asyncio.start_server(partial(site, {3, 12}), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with Runtime(Pool("fetchers", partial(Fetcher, port), size=4)) as runtime:
            fetched = await crawl(runtime)
            restarts = sum(actor.restarts for actor in runtime.actors())
    print(f"Fetched {len(fetched)} of {PAGES} pages, with {restarts} restarts")


if __name__ == "__main__":
    asyncio.run(main())
