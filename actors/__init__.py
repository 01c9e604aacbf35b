"""Actors, their addresses, mailboxes and timers, and the durable kinds."""
