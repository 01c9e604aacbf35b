"""Event-sourced actors, whose state is the fold of their events."""
