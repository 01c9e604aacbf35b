import asyncio
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from click.testing import CliRunner

from regrow import RegrowError, Rejected
from regrow.cli import main
from tests.cli import shop
from tests.waiting import block_until

ROOT = Path(__file__).parents[2]


def regrow(*args, code=0, input=None, env=None):
    """Run a command in this process. An exception that would print a traceback fails the test."""
    result = CliRunner().invoke(main, list(map(str, args)), input, env, catch_exceptions=False)
    assert result.exit_code in (code if isinstance(code, tuple) else (code,)), result.output
    assert "Traceback" not in result.output or "--json" in args
    return result


def listed(*args, **options):
    return json.loads(regrow(*args, "--json", **options).stdout)


def site(remark):
    """Where the shop's line with this comment is."""
    lines = Path(shop.__file__).read_text().splitlines()
    return f"shop.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {remark}'))}"


@contextmanager
def process(*args, **options):
    """A command as a process of its own."""
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "regrow", *map(str, args)]
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes | options) as child:
        try:
            yield child
        finally:
            child.kill()


class Service:
    """The shop, up for as long as the `with` block lasts, on a thread of its own."""

    def __init__(self, store):
        self.runtime = shop.make(store)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.do(self.runtime.__aenter__())
        return self

    def __exit__(self, *error):
        try:
            self.do(self.runtime.__aexit__(None, None, None))
            self.do(self._loop.shutdown_default_executor())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def do(self, work):
        """Await a coroutine, or what a function returns, on the service's loop."""

        async def perform():
            return await (work() if callable(work) else work)

        return asyncio.run_coroutine_threadsafe(perform(), self._loop).result(60)

    def start(self, workflow, id, *args):
        self.do(self.runtime.run(workflow, id).start(*args))
        block_until(lambda: self.status(id) not in ("pending", "running"))

    def status(self, id):
        return self.do(self.runtime.run(shop.approve, id).status())

    def result(self, workflow, id):
        return self.do(self.runtime.run(workflow, id).result())

    def inventory(self, key, message, *args):
        self.do(lambda: self.runtime.entity(shop.Inventory, key).send(message, *args))
        self.do(lambda: self.runtime.entity(shop.Inventory, key).ask(shop.Inventory.add, 0, key))

    def crash(self, why):
        with suppress(RegrowError, Rejected):
            self.do(
                lambda: self.runtime.ref(shop.Rates, "/pricing/rates").ask(shop.Rates.crash, why)
            )

    def fill(self):
        """One of everything."""
        self.start(shop.approve, "order-17", "tea")
        self.start(shop.pay, "paid", 1)
        self.start(shop.pay, "unpaid", 2)
        self.start(shop.outer, "stuck-one")
        self.start(shop.etl, "nightly")
        self.inventory("tea", shop.Inventory.add, 5)
        self.inventory("tea", shop.Inventory.recount_later)
        self.inventory("coffee", shop.Inventory.spoil, "mould")
