"""When a step or a run may start."""
