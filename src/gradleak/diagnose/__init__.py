"""From growth to its cause: cycles, holders and source lines."""
