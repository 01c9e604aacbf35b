"""A chat room over TCP. Each connection is an actor, and the room watches them come and go."""

import asyncio
from contextlib import suppress

from regrow import Actor, ActorStopped, Child, Exit, Mailbox, Ref, Rejected, Runtime


class NameTaken(Rejected):
    pass


class Room(Actor):
    def __init__(self) -> None:
        self.members: dict[str, Ref[Member]] = {}

    async def join(self, name: str, member: "Ref[Member]") -> None:
        if name in self.members:
            raise NameTaken(f"{name} is here already")
        self.members[name] = member
        self.ctx.watch(member)
        await self.post(f"* {name} joined")

    async def post(self, line: str) -> None:
        for member in self.members.values():
            with suppress(ActorStopped):  # it has just left, and on_exit is on its way
                member.tell(Member.hear, line)

    async def on_exit(self, exit: Exit) -> None:
        name = next(name for name, member in self.members.items() if exit.of(member))
        del self.members[name]
        await self.post(f"* {name} left")


# A slow reader misses old lines, and never holds up the room.
class Member(Actor, mailbox=Mailbox(100, overflow="drop_old")):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def on_start(self) -> None:
        self.ctx.task(self._listen)

    async def _listen(self) -> None:
        room = self.ctx.ref(Room, "/room")
        name = (await self.reader.readline()).decode().strip()
        try:
            await room.ask(Room.join, name, self.ctx.me)
        except NameTaken as refusal:
            self.writer.write(f"! {refusal}\n".encode())
        else:
            async for line in self.reader:
                await room.send(Room.post, f"{name}: {line.decode().strip()}")
        self.ctx.stop()

    async def hear(self, line: str) -> None:
        self.writer.write(f"{line}\n".encode())
        await self.writer.drain()

    async def on_stop(self, error: BaseException | None) -> None:
        self.writer.close()


async def talk(port: int) -> None:
    """Three clients, and what they see."""

    async def connect(name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{name}\n".encode())
        return reader, writer

    async def show(screen: asyncio.StreamReader) -> None:
        print((await screen.readline()).decode().strip())

    screen, red = await connect("red")
    await show(screen)
    _, blue = await connect("blue")
    await show(screen)
    blue.write(b"hello\n")
    await show(screen)
    refused, second_red = await connect("red")
    await show(refused)
    blue.close()
    await show(screen)
    red.close()
    second_red.close()


async def main() -> None:
    async with Runtime(Child("room", Room)) as runtime:

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # A broken connection cannot be restarted, so its actor is temporary.
            await runtime.spawn(lambda: Member(reader, writer), restart="temporary")

        async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
            await talk(server.sockets[0].getsockname()[1])


if __name__ == "__main__":
    asyncio.run(main())
