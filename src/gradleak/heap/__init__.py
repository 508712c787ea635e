"""The census: objects, their paths and their sizes, found without running user code."""
