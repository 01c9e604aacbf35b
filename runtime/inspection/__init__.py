"""What the command line and the dashboard read. It takes none of the user's code."""
