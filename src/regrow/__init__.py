"""Supervised actors and durable workflows inside an asyncio service."""
