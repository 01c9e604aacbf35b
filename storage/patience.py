"""The SQLite store's name for the timeout."""

from regrow.storage.retry import TIMEOUT_SECONDS

PATIENCE_SECONDS = TIMEOUT_SECONDS
