"""Runs started by the clock."""
