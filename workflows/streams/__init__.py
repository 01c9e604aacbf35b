"""Subscriptions and pipelines: supervised work on a stream, retried as steps are."""
