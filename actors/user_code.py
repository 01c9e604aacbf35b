"""For the places where users' code runs outside a handler, and nothing may escape from it."""

from asyncio import CancelledError

# All but a KeyboardInterrupt and the watchdog's interrupt, which are not the code's own doing.
# Around an `await`, a CancelledError may not be either.
USER_ERRORS = (Exception, SystemExit, CancelledError)


def safe_repr(value: object) -> str:
    try:
        return repr(value)
    except USER_ERRORS:
        return f"<{type(value).__name__} whose repr failed>"
