"""Imports what a worker would import as it starts, once, in the process that forks the workers."""

import gc
import importlib

for name in (
    "tests.chaos.worker",
    *("regrow.runtime.assembly", "regrow.runtime.components", "regrow.workflows.engine.engine"),
    *("regrow.workflows.schedules.runner", "regrow.workflows.admission.allocator"),
    *("regrow.storage.sqlite.threaded", "regrow.storage.postgres.store"),
    *("regrow.storage.encryption.store", "regrow.storage.encryption.cipher"),
    *("anyio._backends._asyncio", "uvloop", "aiosqlite", "asyncpg", "wasmtime"),
    *("sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql"),
):
    importlib.import_module(name)
gc.freeze()  # so that a worker's collections neither scan nor copy these pages
