"""Actors whose state and mail are committed to the store.

A message starts at a `DurableRef`, which encodes it as a `Letter`. The `Post` stores that, and
wraps it in a `Parcel` for its `Recipient`: `Entities`, or `Named` for an actor in the tree. Letters
from other processes come in through the `Intake`.

Each actor's cell has a `Keeper`, which runs a message as one `Transaction` and keeps the state in a
`Memory`. A message that cannot run yet goes to a `Porter`. Mail that does not fit in memory is a
`Backlog`, and the `Waker` loads the entities that have some. `Residents` holds all these together.
"""
