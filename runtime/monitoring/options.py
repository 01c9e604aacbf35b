"""What a user passes to `Runtime` to turn monitoring on."""

import importlib
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from regrow.actors.units import Duration, positive_seconds, seconds, whole
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

Rule: TypeAlias = Literal[
    "restart_storm", "stuck_run", "growing_mailbox", "error_rate", "loop_lag", "failing_store"
]
_Event: TypeAlias = MutableMapping[str, Any]


def _require(module: str, package: str, wanted_by: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise DefinitionError(f"{wanted_by} needs {package}: pip install {package}") from error


class Metrics:
    """Prometheus metrics, for `Runtime(metrics=...)`. It needs the `prometheus` extra.

    They go into `registry`, or into a new one of their own. `name` is their `runtime` label, which
    tells apart runtimes that share a registry. It is also an ASGI app that serves the registry:
    `app.routes.append(Route("/metrics", metrics))`.
    """

    def __init__(
        self, registry: "CollectorRegistry | None" = None, *, name: str = "default"
    ) -> None:
        _require("prometheus_client", "prometheus-client", "Metrics")
        from prometheus_client import CollectorRegistry

        from regrow.runtime.monitoring.instruments import instruments_in

        if not isinstance(name, str) or not name or not name.isprintable():
            raise DefinitionError(f"The name of Metrics is {name!r}. Give some printable text.")
        if registry is not None and not isinstance(registry, CollectorRegistry):
            raise DefinitionError(
                f"Metrics was given {registry!r}. Give a CollectorRegistry, or name=..."
            )
        self._registry = CollectorRegistry() if registry is None else registry
        self._name = name
        self._instruments = instruments_in(self._registry)

    @property
    def registry(self) -> "CollectorRegistry":
        """Where the metrics are. Your own may join them."""
        return self._registry

    def render(self) -> bytes:
        """The registry in Prometheus's text format. Any thread may call it."""
        from prometheus_client import generate_latest

        from regrow.runtime.monitoring.instruments import exposed

        return generate_latest(exposed(self._registry))

    async def __call__(
        self,
        scope: _Event,
        receive: Callable[[], Awaitable[_Event]],
        send: Callable[[_Event], Awaitable[None]],
    ) -> None:
        if scope["type"] != "http":
            return
        from anyio import to_thread

        body = await to_thread.run_sync(self.render)  # thousands of lines would hold up the loop
        headers = [
            (b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),
            (b"content-length", b"%d" % len(body)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


class Tracing:
    """OpenTelemetry spans, for `Runtime(tracing=...)`. It needs the `opentelemetry` extra.

    They go to `provider`, or to the global one.
    """

    def __init__(self, provider: "TracerProvider | None" = None) -> None:
        _require("opentelemetry.trace", "opentelemetry-api", "Tracing")
        if provider is not None and not hasattr(provider, "get_tracer"):
            raise DefinitionError(f"Tracing was given {provider!r}. Give a TracerProvider.")
        self._provider = provider


@dataclass(frozen=True)
class Alert:
    """`rule` has begun to hold for `subject`, or with `firing` false has ceased to.

    `subject` is an actor's path or class, a step, a run's id, or the store or the event loop.
    `since` is when it fired.
    """

    rule: Rule
    subject: str
    firing: bool
    detail: str
    since: datetime

    def __str__(self) -> str:
        return f"{self.rule} {'fired' if self.firing else 'cleared'}: {self.detail}"


@dataclass(frozen=True)
class Alerts:
    """Rules for `Runtime(alerts=...)`. `None`, or `stuck_run=False`, turns one off.

    `handler`, plain or async, is called once when a rule fires for a subject and once when it
    clears, one call at a time and in order.
    """

    handler: Callable[[Alert], object]
    _: KW_ONLY
    restart_storm: int | None = 10  # crashes of one actor `within` the window
    stuck_run: bool = True
    growing_mailbox: int | None = 1_000  # waiting messages, in a mailbox that is not shrinking
    error_rate: float | None = 0.2  # the share of a class's messages, or a step's attempts
    loop_lag: Duration | None = 0.5
    failing_store: Duration | None = 5.0  # for how long it has failed
    within: Duration = 60.0

    def __post_init__(self) -> None:
        if not callable(self.handler):
            raise DefinitionError(
                f"The handler of Alerts is {self.handler!r}. Give a function that takes an Alert."
            )
        positive_seconds(self.within, "within")
        if self.restart_storm is not None:
            whole(self.restart_storm, "restart_storm")
        if self.growing_mailbox is not None:
            whole(self.growing_mailbox, "growing_mailbox")
        if self.loop_lag is not None:
            positive_seconds(self.loop_lag, "loop_lag")
        if self.failing_store is not None:
            seconds(self.failing_store, "failing_store")
        stuck: object = self.stuck_run
        if not isinstance(stuck, bool | None):
            raise DefinitionError(f"stuck_run is {stuck!r}. Give True or False.")
        rate: object = self.error_rate
        if rate is True or not (rate is None or (isinstance(rate, int | float) and 0 < rate <= 1)):
            raise DefinitionError(f"error_rate is {rate!r}. Give a share above 0 and up to 1.")
