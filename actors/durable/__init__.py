"""Durable actors: one transaction for each message, and entities."""
