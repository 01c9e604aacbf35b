"""Connects carried variables, metrics, spans and alerts to one open runtime."""

import math
from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.baggage import Baggage, Passenger
from regrow.actors.events import EventKind
from regrow.actors.units import seconds
from regrow.runtime.components import Components
from regrow.runtime.monitoring.listener import MonitorListener
from regrow.runtime.monitoring.notifier import Notifier
from regrow.runtime.monitoring.rules import rules_of
from regrow.runtime.monitoring.sampler import Sampler
from regrow.runtime.monitoring.tap import Tap
from regrow.workflows.execution.observing import Observer

if TYPE_CHECKING:
    from regrow.runtime.monitoring.spans import Spans

_FAULTS: list[EventKind] = ["crashed", "gave_up", "restarted", "budget_exceeded", "dead_letter"]


class Monitor:
    """It is made before the first actor, since each decides then which path its messages take."""

    def __init__(self, components: Components) -> None:
        system, plan = components.system, components.plan
        self._components = components
        self._listeners: list[MonitorListener] = []
        self._spans: Spans | None = None
        self._sampler: Sampler | None = None
        passengers: list[Passenger] = [*plan.carry]
        if plan.tracing is not None:
            from regrow.runtime.monitoring import spans

            self._spans = spans.Spans(plan.tracing, system)
            passengers.append(self._spans.parent)
        if passengers:
            system.baggage = Baggage(passengers)
            system.fast_loop = object()
        self._add_listeners()
        told = [
            each for each in self._listeners if type(each).handled is not MonitorListener.handled
        ]
        if passengers or told:
            system.tap = Tap(system, plan.carry, self._spans, told).follow

    def _add_listeners(self) -> None:
        components, listeners = self._components, self._listeners
        within, deep = 0.0, math.inf
        if (metrics := components.plan.metrics) is not None:
            from regrow.runtime.monitoring.recorder import MetricsRecorder

            listeners.append(recorder := MetricsRecorder(metrics, components))
            components.cleanup.callback(recorder.close)
        if (alerts := components.plan.alerts) is not None:
            components.parts.append(notifier := Notifier(components.system, alerts.handler))
            listeners += rules_of(alerts, components, notifier)
            within, deep = seconds(alerts.within, "within"), (alerts.growing_mailbox or deep) / 2
        if listeners:
            self._sampler = Sampler(components, list(listeners), within, deep)
            if components.system.simulated:
                listeners.append(self._sampler)

    def start(self) -> None:
        """The store is open, if there is one, and no actor has started."""
        components, engine = self._components, self._components.engine
        for listener in self._listeners:
            subscription = components.system.events.subscribe(listener.happened, _FAULTS)
            components.cleanup.callback(subscription.cancel)
        if engine is not None:
            observers: list[Observer] = [listener.progressed for listener in self._listeners]
            if self._spans is not None:
                observers.append(partial(self._spans.progressed, engine))
            for observer in observers:
                engine.observers.append(observer)
                components.cleanup.callback(engine.observers.remove, observer)
            engine.writer.on_commit += [listener.committed for listener in self._listeners]
        if self._sampler is not None:
            self._sampler.start()
