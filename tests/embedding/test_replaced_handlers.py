from functools import partial

import pytest

from regrow import Actor, Pool, Runtime
from regrow.testing import simulate


class Repository(Actor):
    def __init__(self):
        self.get = partial(self.get, "a session")

    async def get(self, session, id):
        return id

    async def put(self, session, id): ...


def test_a_handler_that_the_instance_replaces_takes_its_own_arguments():
    async def main():
        async with Runtime(Pool("pool", Repository, size=2)) as rt:
            for ref in (await rt.spawn(Repository), rt.ref(Repository, "/pool")):
                assert await ref.ask(Repository.get, 1) == 1
                with pytest.raises(TypeError, match="cannot take this call"):
                    ref.tell(Repository.put, 1)

    simulate(main)
