"""An operator's writes, from the command line and the dashboard."""
