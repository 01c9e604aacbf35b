"""A web page on a runtime or a store. It needs the `dashboard` extra."""

try:
    from regrow.dashboard.app import Dashboard
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "starlette":
        raise
    raise ModuleNotFoundError(
        "The dashboard needs starlette: pip install starlette",
        name="starlette",
    ) from None

__all__ = ["Dashboard"]
