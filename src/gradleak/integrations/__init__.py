"""Each turns one framework's events into calls on a Session, and carries out a halt."""
