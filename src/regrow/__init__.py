"""Supervised actors and durable workflows inside an asyncio service."""

import re
from importlib import import_module
from typing import TYPE_CHECKING

from regrow.actors.actor import Actor, DurableActor, Exit
from regrow.actors.clock import Cancellable
from regrow.actors.context import Context, context, cooperate
from regrow.actors.errors import (
    ActorCrashed,
    ActorStopped,
    BudgetExceeded,
    Conflict,
    Deadlock,
    MailboxFull,
    NotFound,
    ResourceExhausted,
)
from regrow.actors.events import ActorEvent, DeadLetter
from regrow.actors.policies import Backoff, Budget, Limit, Mailbox, Scheduling
from regrow.actors.ref import Ref
from regrow.actors.replies import Reply
from regrow.actors.topics.ref import TopicRef
from regrow.actors.topics.topic import Event, Topic
from regrow.actors.units import Amount, Duration
from regrow.runtime.health import Health
from regrow.runtime.monitoring.options import Alert, Alerts, Metrics, Tracing
from regrow.runtime.portal import Portal
from regrow.runtime.runtime import ActorInfo, Runtime
from regrow.runtime.serve import serve
from regrow.storage.codec import StoredAs
from regrow.storage.encryption.keys import Encryption
from regrow.storage.errors import DefinitionError, EncodingError, RegrowError, Rejected, StoreError
from regrow.supervision.handle import SupervisorRef
from regrow.supervision.specs import Child, Pool, Service, Supervisor

if TYPE_CHECKING:
    from regrow.actors.event_sourcing.sourced import EventSourcedActor
    from regrow.actors.machines.chart import Transition
    from regrow.actors.machines.machine import InvalidTransition, Machine, TransitionRecord
    from regrow.runtime.actor_report import ActorReport
    from regrow.supervision.breaker import CircuitBreaker, CircuitOpen
    from regrow.workflows.definition import Workflow, workflow
    from regrow.workflows.engine.dry_run import StuckRun
    from regrow.workflows.errors import RetryAfter, RunCancelled, RunFailed, RunStuck, StepFailed
    from regrow.workflows.flow import Flow
    from regrow.workflows.graphs.graph import Graph
    from regrow.workflows.graphs.layout import Node
    from regrow.workflows.pipelines.pipeline import Pipeline
    from regrow.workflows.pipelines.runner import StageStats
    from regrow.workflows.questions import Question
    from regrow.workflows.run import Run
    from regrow.workflows.schedules.schedule import Schedule, Tick
    from regrow.workflows.schedules.stored import ScheduleInfo
    from regrow.workflows.signals import Signal
    from regrow.workflows.specs import Retry
    from regrow.workflows.steps import Step, step
    from regrow.workflows.store.reading import Progress, RunInfo, StepRecord
    from regrow.workflows.store.records import ResourceUsage, RunStatus
    from regrow.workflows.streams.stream import Stream, StreamItem
    from regrow.workflows.subscriptions.subscription import Subscription
    from regrow.workflows.wasm.steps import wasm_command, wasm_function
else:
    # Many programs use none of these, so each is imported when it is first named.
    _ON_DEMAND = {
        "ActorReport": "runtime.actor_report",
        "CircuitBreaker": "supervision.breaker",
        "CircuitOpen": "supervision.breaker",
        "Transition": "actors.machines.chart",
        "InvalidTransition": "actors.machines.machine",
        "Machine": "actors.machines.machine",
        "TransitionRecord": "actors.machines.machine",
        "EventSourcedActor": "actors.event_sourcing.sourced",
        "Graph": "workflows.graphs.graph",
        "Node": "workflows.graphs.layout",
        "StageStats": "workflows.pipelines.runner",
        "Pipeline": "workflows.pipelines.pipeline",
        "Subscription": "workflows.subscriptions.subscription",
        "wasm_command": "workflows.wasm.steps",
        "wasm_function": "workflows.wasm.steps",
        "Workflow": "workflows.definition",
        "workflow": "workflows.definition",
        "StuckRun": "workflows.engine.dry_run",
        "RetryAfter": "workflows.errors",
        "RunCancelled": "workflows.errors",
        "RunFailed": "workflows.errors",
        "RunStuck": "workflows.errors",
        "StepFailed": "workflows.errors",
        "Flow": "workflows.flow",
        "Question": "workflows.questions",
        "Run": "workflows.run",
        "Schedule": "workflows.schedules.schedule",
        "Tick": "workflows.schedules.schedule",
        "ScheduleInfo": "workflows.schedules.stored",
        "Signal": "workflows.signals",
        "Retry": "workflows.specs",
        "Step": "workflows.steps",
        "step": "workflows.steps",
        "Progress": "workflows.store.reading",
        "RunInfo": "workflows.store.reading",
        "StepRecord": "workflows.store.reading",
        "ResourceUsage": "workflows.store.records",
        "RunStatus": "workflows.store.records",
        "Stream": "workflows.streams.stream",
        "StreamItem": "workflows.streams.stream",
    }

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'regrow' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"regrow.{_ON_DEMAND[name]}"), name)
        return value

    def __dir__():
        return __all__

    def _qualify_hints(kind):
        """Have its methods' annotations name these through the package, for `get_type_hints`."""

        def qualified(word):
            return f"regrow.{word[0]}" if word[0] in _ON_DEMAND else word[0]

        import_module(kind.__module__).regrow = import_module(__name__)
        for method in vars(kind).values():
            hints = getattr(method, "__annotations__", {})
            for name, hint in hints.items():
                if isinstance(hint, str):
                    hints[name] = re.sub(r"[\w.]+", qualified, hint)
                    method.__annotations__ = hints  # or Python 3.14 may compute them again

    _qualify_hints(Runtime)


__all__ = [
    "Actor",
    "ActorCrashed",
    "ActorEvent",
    "ActorInfo",
    "ActorReport",
    "ActorStopped",
    "Alert",
    "Alerts",
    "Amount",
    "Backoff",
    "Budget",
    "BudgetExceeded",
    "Cancellable",
    "Child",
    "CircuitBreaker",
    "CircuitOpen",
    "Conflict",
    "Context",
    "DeadLetter",
    "Deadlock",
    "DefinitionError",
    "DurableActor",
    "Duration",
    "EncodingError",
    "Encryption",
    "Event",
    "EventSourcedActor",
    "Exit",
    "Flow",
    "Graph",
    "Health",
    "InvalidTransition",
    "Limit",
    "Machine",
    "Mailbox",
    "MailboxFull",
    "Metrics",
    "Node",
    "NotFound",
    "Pipeline",
    "Pool",
    "Portal",
    "Progress",
    "Question",
    "Ref",
    "RegrowError",
    "Rejected",
    "Reply",
    "ResourceExhausted",
    "ResourceUsage",
    "Retry",
    "RetryAfter",
    "Run",
    "RunCancelled",
    "RunFailed",
    "RunInfo",
    "RunStatus",
    "RunStuck",
    "Runtime",
    "Schedule",
    "ScheduleInfo",
    "Scheduling",
    "Service",
    "Signal",
    "StageStats",
    "Step",
    "StepFailed",
    "StepRecord",
    "StoreError",
    "StoredAs",
    "Stream",
    "StreamItem",
    "StuckRun",
    "Subscription",
    "Supervisor",
    "SupervisorRef",
    "Tick",
    "Topic",
    "TopicRef",
    "Tracing",
    "Transition",
    "TransitionRecord",
    "Workflow",
    "context",
    "cooperate",
    "serve",
    "step",
    "wasm_command",
    "wasm_function",
    "workflow",
]
