"""Plain Python reference cycles that pin tensors until the collector runs."""
