"""How a running process shows itself to `regrow tree`, `regrow top` and the dashboard."""
