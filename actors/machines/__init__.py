"""State machines: durable actors whose state changes by a table."""
