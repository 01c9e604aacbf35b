"""The SQLite store: in a file, in memory, or inline for simulations."""
