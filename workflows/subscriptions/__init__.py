"""Durable subscriptions to topics."""
