"""Commands as an outbox keeps them. Any thread may make one, with or without an open runtime."""

import threading
import time
import uuid
from typing import Any

from msgspec import Struct

from regrow.actors.ambient import current
from regrow.actors.baggage import Baggage
from regrow.actors.durable.services import make_codecs
from regrow.actors.errors import ActorStopped
from regrow.actors.mail.router import MailRouter
from regrow.runtime.runtime import Runtime
from regrow.storage.codec import Codecs, pack, unpack
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.tables.actors import MailRow
from regrow.storage.tables.runs import HoldRow
from regrow.transactional.tables import Command
from regrow.workflows.execution.cells import StepCell
from regrow.workflows.replay.request import BODY
from regrow.workflows.run import Run
from regrow.workflows.signals import Signal
from regrow.workflows.store.names import RUN, call_of_child
from regrow.workflows.store.outboxes import RELAYED
from regrow.workflows.store.records import Signalled, StartCommand


class _Data(Struct, omit_defaults=True):
    """`Command.data`. It is stored, so a new field needs a default."""

    verb: str
    payload: bytes
    baggage: bytes | None = None
    holder: tuple[str, int] | None = None  # the run and generation whose step sent it


class ThreadCodecs(threading.local):
    """A runtime's own codecs are compiled on its event loop, and take no lock."""

    def __init__(self) -> None:
        self.codecs = make_codecs(_services_of_caller)


def _services_of_caller() -> Any:
    cell = getattr(current.get(), "_cell", None)
    if cell is None:
        raise ActorStopped("A Ref cannot be read away from its runtime.")
    return cell.system.services


def start_command(
    codecs: Codecs, run: Run[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Command:
    assembly, workflow = _runtime_of(run)._assembly, run._workflow
    if call_of_child(run.id) is not None:
        raise DefinitionError(f"Ids that end as {run.id!r} does are kept for child runs.")
    input = workflow.signature(codecs).encode(args, kwargs, f"The input of {workflow.name}")
    start = workflow.start_command(input)
    if run._options is not None:
        now = time.time() if assembly is None else assembly.system.clock.wall()
        start = run._options.applied_to(start, now)
    return _command(run, "start", start)


def signal_command(codecs: Codecs, run: Run[..., Any], signal: Signal[Any], value: Any) -> Command:
    if not isinstance(signal, Signal):
        raise TypeError(f"signal() was given {signal!r}. Give a Signal[...]('name').")
    blob = signal._codec(codecs).encode(value, f"Signal {signal.name!r}")
    return _command(run, "signal", Signalled(signal.name, blob))


def lacks_a_relay(run: Run[..., Any]) -> bool:
    """Whether its runtime is running, and passes on no outbox."""
    runtime = _runtime_of(run)
    if (assembly := runtime._assembly) is None or assembly.system.outboxes:
        return False
    return runtime.health().status == "running"


def _runtime_of(run: Run[..., Any]) -> Runtime:
    if not isinstance(run, Run):
        raise TypeError(f"{run!r} is not a run. Give runtime.run(workflow, id).")
    runtime = getattr(run._open, "__self__", None)
    if BODY.get() is not None or not isinstance(runtime, Runtime):
        raise DefinitionError("A workflow's body cannot use a database. Do that in a step.")
    return runtime


def _command(run: Run[..., Any], verb: str, payload: StartCommand | Signalled) -> Command:
    runtime = _runtime_of(run)
    system = None if runtime._assembly is None else runtime._assembly.system
    baggage = (system and system.baggage) or Baggage(runtime._plan.carry)
    cell, holder = getattr(current.get(), "_cell", None), None
    if isinstance(cell, StepCell) and cell.system is system:
        holder = cell.owner.run.id, cell.owner.run.state.generation
    data = _Data(verb, pack(payload), baggage.encode(), holder)
    return Command(uuid.uuid4().hex, run.id, pack(data))


def rows_for(router: MailRouter, command: Command) -> tuple[MailRow, HoldRow | None]:
    """Its stored message, and what keeps its run for a step that may return the id to its body."""
    try:
        data = unpack(command.data, f"A command for run {command.run!r}", _Data)
    except EncodingError:  # the run's owner makes a dead letter of it
        data = _Data("(unreadable)", pack({"data": command.data}))
    row = router.compose(RUN, command.run, data.verb, data.payload, once=RELAYED + command.id)
    return row._replace(baggage=data.baggage), data.holder and HoldRow(command.run, *data.holder)
