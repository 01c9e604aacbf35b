"""One round: a new store, three workers under faults, and an audit."""

import random
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.audit import audit
from tests.chaos.disks import disk_at
from tests.chaos.faults import LEASE, Faults
from tests.chaos.fleet import Fleet
from tests.chaos.worker import Settings
from tests.postgres import Cluster

PATIENCE = 60  # seconds, for what is left to do when the faults end


async def play(store, kills, seed, *, encrypted=False, may_mount=True, keep_in=None):
    """Returns the evidence, and how the disk was filled. `keep_in` gets a backup of the store."""
    dice = random.Random(seed)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="regrow-chaos-")))
        folder.chmod(0o755)  # the server may run as another user
        (place := folder / "disk").mkdir()
        disk, server = stack.enter_context(disk_at(place, may_mount)), None
        urls = f"{place}/store.db", f"sqlite+aiosqlite:///{place}/shop.db"
        if store == "postgres":
            server = Cluster(place / "server")
            stack.callback(server.stop, "immediate")
            url = server.start()
            server.configure(min_wal_size="32MB", max_wal_size="64MB")  # the disk is small
            server.restart()
            urls = f"{url}?lease={LEASE}", url.replace("postgresql:", "postgresql+asyncpg:")
        settings = Settings(seed, *urls, dice.randbytes(32) if encrypted else None)
        shop = settings.shop()
        await shop.create_tables()
        await shop.engine.dispose()
        fleet = Fleet(settings)
        try:
            fleet.start()
            await Faults(fleet, disk, server, dice).inflict(kills)
            await fleet.finish(PATIENCE)
        finally:
            await fleet.stop(signal.SIGKILL)
        evidence = await audit(fleet, folder, PATIENCE)
        if keep_in:
            shutil.copy(folder / "before pruning.db", keep_in / "store.db")
        return evidence, disk.description
