"""Forks a worker for each socket that it is sent, as a web server that preloads its app would.

That spares each worker the imports. A worker runs the calls that come over its socket on a `Shop`.
"""

import asyncio
import os
import pickle
import pkgutil
import signal
import socket
import sys
import traceback
from contextlib import suppress


def write(writer, value):
    data = pickle.dumps(value)
    writer.write(len(data).to_bytes(4) + data)


async def read(reader):
    """The next value, or None once the other side has gone."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))


async def work(descriptor, make_shop):
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    write(writer, os.getpid())
    args, options = await read(reader)
    if "service" in options:  # as "module:Class", in place of the shop
        make_shop = pkgutil.resolve_name(options.pop("service"))
    shop, tasks = make_shop(*args, **options), []

    async def answer(number, method, args):
        try:
            write(writer, (number, await getattr(shop, method)(*args), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            write(writer, (number, None, error))

    while request := await read(reader):
        tasks.append(asyncio.create_task(answer(*request)))


def reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main():
    import structlog  # noqa: F401
    import uvloop

    with suppress(ImportError):
        import regrow.storage.postgres.store
    import regrow.storage.sqlite.threaded  # noqa: F401
    from tests.cluster.shop import Shop

    signal.signal(signal.SIGCHLD, reap)
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(descriptors[1], 2)
            loop = uvloop.new_event_loop()
            try:
                loop.run_until_complete(work(descriptors[0], Shop))
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
