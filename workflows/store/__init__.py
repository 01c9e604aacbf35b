"""A run's rows, and the rules about them that need none of the user's code."""
