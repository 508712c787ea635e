"""Growth that no holder accounts for."""
