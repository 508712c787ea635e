"""What LeakMonitor needs from Lightning: ranks, loggers and halting."""
