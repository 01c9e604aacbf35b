"""Stopping Python code that does not stop by itself."""
