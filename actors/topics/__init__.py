"""Publish and subscribe, in memory or through an ordered log in the store."""
