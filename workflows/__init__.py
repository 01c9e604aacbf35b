"""Steps, the journal and replay, graphs, undo, admission and schedules."""
