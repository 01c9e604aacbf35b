"""Supervised actors and durable workflows inside an asyncio service."""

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
from regrow.actors.policies import Backoff, Budget, Mailbox, Scheduling
from regrow.actors.ref import Ref
from regrow.actors.units import Amount, Duration
from regrow.runtime.portal import Portal
from regrow.runtime.runtime import ActorInfo, Runtime
from regrow.runtime.serve import serve
from regrow.storage.errors import DefinitionError, EncodingError, RegrowError, Rejected, StoreError
from regrow.supervision.handle import SupervisorRef
from regrow.supervision.specs import Child, Pool, Service, Supervisor

__all__ = [
    "Actor",
    "ActorCrashed",
    "ActorEvent",
    "ActorInfo",
    "ActorStopped",
    "Amount",
    "Backoff",
    "Budget",
    "BudgetExceeded",
    "Cancellable",
    "Child",
    "Conflict",
    "Context",
    "DeadLetter",
    "Deadlock",
    "DefinitionError",
    "DurableActor",
    "Duration",
    "EncodingError",
    "Exit",
    "Mailbox",
    "MailboxFull",
    "NotFound",
    "Pool",
    "Portal",
    "Ref",
    "RegrowError",
    "Rejected",
    "ResourceExhausted",
    "Runtime",
    "Scheduling",
    "Service",
    "StoreError",
    "Supervisor",
    "SupervisorRef",
    "context",
    "cooperate",
    "serve",
]
