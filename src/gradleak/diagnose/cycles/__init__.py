"""Custom Functions whose `ctx` owns their own output."""
