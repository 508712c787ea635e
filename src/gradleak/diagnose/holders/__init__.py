"""Python objects that keep growing, and that have a path from the user's objects."""
