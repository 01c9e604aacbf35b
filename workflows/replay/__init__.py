"""Runs a body so that the same outcomes give the same calls."""
