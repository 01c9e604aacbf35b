"""Starting runs and taking steps in the transactions of the application's own database."""

try:
    from regrow.sqlalchemy.database import Database
except ImportError as error:
    raise ImportError(
        f"regrow.sqlalchemy cannot be imported: {error}. Run: pip install 'sqlalchemy[asyncio]'"
    ) from error

__all__ = ["Database"]
