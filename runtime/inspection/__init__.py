"""What the command line and the dashboard read and order. It takes none of the user's code."""
