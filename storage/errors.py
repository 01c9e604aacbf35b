"""The root of regrow's errors, and those that the lowest layer raises."""


class Rejected(Exception):
    """The base of expected refusals: one reaches the caller, crashes nothing, is not retried."""


class RegrowError(Exception):
    """The base of every error that regrow raises."""


class DefinitionError(RegrowError):
    """An actor, step, workflow or option is declared or used in a way that cannot work."""


class EncodingError(RegrowError):
    """A value cannot be stored as its annotation says, or a stored one no longer fits it."""


class StoreError(RegrowError):
    """The store cannot be used. After a write it means "not confirmed": it may still land."""


class StoreMissing(StoreError):
    """There is no store at that place, and the caller did not want one made."""


class KeyRefused(StoreError):
    """The keys that were given, or the lack of any, do not fit the store."""


class StoreUnavailable(StoreError):
    """Locked, full or unreachable for now: the same call is worth repeating."""


class Fenced(StoreError):
    """Another process has taken over this one's shards, so it may commit nothing more."""


class BatchRefused(StoreError):
    """A batch holds a value that its column cannot take, so repeating it is of no use."""
