"""A dry run for a runtime that is not open: its store is only read, and its code only replayed."""

import asyncio
from contextlib import nullcontext
from typing import Any, NoReturn

from regrow.actors.directory import Directory
from regrow.actors.durable.address import DurableRef
from regrow.actors.durable.services import pack_ref
from regrow.actors.ref import Ref
from regrow.runtime.bodies import bodies_watched
from regrow.runtime.environment import Environment
from regrow.runtime.plan import Plan
from regrow.storage.codec import Codecs, Custom
from regrow.storage.encryption.unlocking import unlocked
from regrow.storage.encryption.withholding import withholding
from regrow.storage.errors import DefinitionError
from regrow.workflows.engine.body_host import EngineBodyHost
from regrow.workflows.engine.dry_run import StuckRun, dry_run, unusable


def _no_engine() -> NoReturn:
    raise DefinitionError("A dry run carries out no call.")


def closed_codecs(plan: Plan, directory: Directory) -> Codecs:
    def unpack_ref(data: Any) -> DurableRef[Any]:
        return DurableRef(directory, data[0], data[1], plan.entities.get(data[0]))

    return Codecs({Ref: Custom(pack_ref, unpack_ref)})


async def dry_run_closed(plan: Plan, directory: Directory) -> list[StuckRun]:
    for workflow in plan.workflows.values():
        workflow.check()
    host = EngineBodyHost(plan.workflows, closed_codecs(plan, directory), directory, _no_engine)
    if plan.store is None or plan.store == ":memory:":
        return unusable(host)
    store = Environment.of(asyncio.get_running_loop()).store_to_read(plan.store)
    try:
        await store.open()
        readable = await unlocked(store, plan.encryption)
        with bodies_watched(), withholding() if plan.encryption else nullcontext():
            return await dry_run(readable, host)
    finally:
        await store.close()
