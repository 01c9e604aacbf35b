"""Actors whose state, mail and timers are in the store."""
