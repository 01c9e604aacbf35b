"""Pipelines: stages with bounded queues between them."""
