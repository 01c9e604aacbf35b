"""What encryption must know of the tables, beyond their columns. It covers every blob unasked."""

# Text that can hold a user's value. The store cannot search or sort it, and finds a key only whole.
# Any other text column is readable, and docs/personal-data.md must list it.
PRIVATE_TEXT: dict[str, tuple[str, ...]] = {
    "audit": ("detail", "reason"),
    "dead_letters": ("reason",),
    "schedule_ticks": ("skipped",),
    "step_cache": ("digest",),
}

# A serial table's row has no key when it is written, so its values are bound to these columns.
# An entry is part of the store's format.
BOUND_TO: dict[str, tuple[str, ...]] = {
    "events": ("topic", "id"),
    "inbox": ("kind", "key"),
}

DAMAGED_TEXT = "(damaged: it cannot be decrypted)"
