"""Hands the allocator's grants to the runs that wait for them."""

import asyncio
from functools import partial

from regrow.actors.mail.delivery import Delivery
from regrow.storage.codec import unpack
from regrow.storage.errors import EncodingError
from regrow.workflows.admission.messages import Release, RunGrant
from regrow.workflows.execution.execution import Execution
from regrow.workflows.execution.host import RunHost


def take_grant(host: RunHost, delivery: Delivery) -> None:
    try:
        grant = unpack(delivery.row.arguments, "A permit", RunGrant)
    except EncodingError as error:
        delivery.set_exception(error)
        return

    def act(run: Execution | None) -> None:
        if run is not None and run.residency.evicting:  # it could start nothing, and lose its turn
            host.router.hand_back(delivery)
            return
        if run is not None and not run.state.final and run.limits.permits().take(grant):
            run.poke()
        else:
            host.permits.send_now(Release(grant.id, unused=True))
        host.router.settle(delivery)

    # Never at once, since it may follow from something that this very run is in the middle of.
    host.loaded.visit(delivery.row.key, act, first=partial(asyncio.sleep, 0))
