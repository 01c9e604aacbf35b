"""Stored messages on their way between shards."""
