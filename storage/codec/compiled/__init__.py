"""Quicker ways to do what the shapes do, for the usual value. They give the same bytes and values.

What they are not sure of goes to the shapes, which have the rules and the errors.
"""
