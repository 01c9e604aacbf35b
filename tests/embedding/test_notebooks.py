"""A runtime in a real Jupyter kernel."""

import pytest

pytestmark = pytest.mark.slow

DEFINITIONS = """
@dataclass
class Order:
    cents: int

@step
def price(order: Order) -> int:
    return order.cents * {factor}

@workflow
async def checkout(flow: Flow, order: Order, wait: bool = False) -> tuple[str, int]:
    cents = await price(order)
    if wait:
        await flow.wait(go)
    return "{label}", cents
"""
OPEN = """
await opened.aclose()
runtime = await opened.enter_async_context(Runtime(store="notebook.db", workflows=[checkout]))
"""


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell, and returns what it printed or raised."""
    from jupyter_client.manager import start_new_kernel

    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager, client = start_new_kernel(cwd=tmp_path)

    def run(code, interrupt=False):
        shown = []

        def keep(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown.append(content["text"])
                if interrupt:
                    manager.interrupt_kernel()
            elif message["msg_type"] == "error":
                shown.append(f"{content['ename']}: {content['evalue']}")

        client.execute_interactive(code, output_hook=keep, timeout=30, stop_on_error=False)
        return "".join(shown).strip()

    imports = "import asyncio, time\nfrom dataclasses import dataclass\nfrom regrow import *"
    run(f"{imports}\nfrom contextlib import AsyncExitStack")
    run("opened, go = AsyncExitStack(), Signal[None]('go')")
    assert run(DEFINITIONS.format(factor=1, label="first")) == run(OPEN) == ""
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_runtime_lasts_over_cells_and_a_new_one_takes_up_the_edited_code(cell):
    assert cell("print(await runtime.run(checkout).execute(Order(5)))") == "('first', 5)"
    assert cell("run = await runtime.run(checkout, 'open').start(Order(5), True)") == ""
    assert cell("while await run.status() != 'waiting': await asyncio.sleep(0.01)") == ""
    assert cell(DEFINITIONS.format(factor=2, label="second")) == ""
    stale = cell("print(await runtime.run(checkout).execute(Order(5)))")
    assert "new Runtime" in stale, stale
    assert cell(OPEN) == ""
    assert cell("print(await runtime.run(checkout).execute(Order(5)))") == "('second', 10)"
    assert cell("run = runtime.run(checkout, 'open')\nawait run.signal(go, None)") == ""
    assert cell("print(await run.result())") == "('second', 5)"
    assert cell("await opened.aclose()") == ""


def test_a_runtime_outlasts_a_cell_that_fails_or_is_interrupted(cell):
    assert cell("run = await runtime.run(checkout).start(Order(5), True)") == ""
    assert cell("1 / 0").startswith("ZeroDivisionError")
    assert "Error" in cell("print('waiting', flush=True)\nawait run.result()", interrupt=True)
    assert "Interrupt" in cell("print('busy', flush=True)\ntime.sleep(60)", interrupt=True)
    assert cell("await run.signal(go, None)\nprint(await run.result())") == "('first', 5)"
    assert cell("print(runtime.health().ready)\nawait opened.aclose()") == "True"
