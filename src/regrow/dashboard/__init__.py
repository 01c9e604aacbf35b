"""A web page on a runtime or a store. It needs the extra `regrow[dashboard]`."""

try:
    from regrow.dashboard.app import Dashboard
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "starlette":
        raise
    raise ModuleNotFoundError(
        "The dashboard needs starlette. Install regrow with its extra: regrow[dashboard].",
        name="starlette",
    ) from None

__all__ = ["Dashboard"]
