"""A worker crashes and is restarted. Its address and its waiting mail survive."""

import asyncio

from regrow import Actor, ActorCrashed, Child, Runtime, Supervisor


class Divider(Actor):
    async def divide(self, a: int, b: int) -> str:
        return f"{a} / {b} = {a / b}, says instance {self.ctx.attempt}"


async def main() -> None:
    async with Runtime(Supervisor("maths", Child("divider", Divider), max_restarts=3)) as runtime:
        divider = runtime.ref(Divider, "/maths/divider")
        for b in (2, 0, 4):
            try:
                print(await divider.ask(Divider.divide, 8, b))
            except ActorCrashed as crash:
                print(crash)


asyncio.run(main())
