"""Tensors that no path from the user's objects reaches."""
