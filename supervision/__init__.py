"""Child specs, restart strategies, limits and back-off."""
