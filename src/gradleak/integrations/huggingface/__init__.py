"""What LeakCallback needs from the `transformers` Trainer."""
