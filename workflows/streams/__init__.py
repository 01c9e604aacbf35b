"""A run's own ordered output: how its body and its steps write it, and how others follow it."""
