"""For the places where users' code runs outside a handler, and nothing may escape from it."""

from asyncio import CancelledError

# All but a KeyboardInterrupt and the watchdog's interrupt, which are not the code's own doing.
# Around an `await`, a CancelledError may not be either.
USER_ERRORS = (Exception, SystemExit, CancelledError)
