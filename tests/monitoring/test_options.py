import subprocess
import sys

import pytest

from regrow import Actor, Alerts, DefinitionError, Metrics, Runtime, Tracing

PLAIN = """
import asyncio, sys
from regrow import Runtime

async def main():
    async with Runtime(store=":memory:") as runtime:
        assert runtime.health().ready
    print(*sys.modules)

asyncio.run(main())
"""


def test_a_runtime_without_monitoring_imports_none_of_it():
    modules = subprocess.check_output([sys.executable, "-c", PLAIN], text=True).split()
    extras = ("prometheus_client", "opentelemetry", "starlette", "regrow.runtime.monitoring.")
    assert [name for name in modules if name.startswith(extras)] == [
        "regrow.runtime.monitoring.options"
    ]


class Caller(Actor):
    async def name(self) -> str:
        return sys._getframe(1).f_globals["__name__"]


async def test_without_monitoring_nothing_stands_between_the_scheduler_and_a_handler():
    callers = []
    for options in ({}, {"metrics": Metrics()}):
        async with Runtime(**options) as runtime:
            callers.append(await (await runtime.spawn(Caller)).ask(Caller.name))
    assert callers == ["regrow.runtime.scheduler", "regrow.runtime.monitoring.tap"]


@pytest.mark.parametrize(
    ("option", "module", "package"),
    [
        (Metrics, "prometheus_client", "prometheus-client"),
        (Tracing, "opentelemetry.trace", "opentelemetry-api"),
    ],
)
def test_a_missing_extra_is_named_with_the_way_to_install_it(option, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DefinitionError, match=f"pip install {package}$"):
        option()


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Runtime(metrics=True), r"Give a Metrics\(\.\.\.\)"),
        (lambda: Runtime(tracing=Tracing), r"Give a Tracing\(\.\.\.\)"),
        (lambda: Runtime(alerts=print), r"alerts is .* Alerts\(\.\.\.\)"),
        (lambda: Metrics("web"), "CollectorRegistry, or name="),
        (lambda: Metrics(name="a\nb"), "printable"),
        (lambda: Tracing("jaeger"), "TracerProvider"),
        (lambda: Alerts("ops"), "Give a function"),
        (lambda: Alerts(print, error_rate=20), "error_rate is 20"),
        (lambda: Alerts(print, error_rate=True), "error_rate is True"),
        (lambda: Alerts(print, stuck_run=60), "stuck_run is 60"),
        (lambda: Alerts(print, restart_storm=0), "restart_storm is 0"),
        (lambda: Alerts(print, growing_mailbox=1.5), "growing_mailbox is 1.5"),
        (lambda: Alerts(print, loop_lag="1s"), "loop_lag is '1s'"),
        (lambda: Alerts(print, failing_store=-1), "failing_store is -1"),
        (lambda: Alerts(print, within=0), "within is zero"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(make, says):
    with pytest.raises(DefinitionError, match=says):
        make()
