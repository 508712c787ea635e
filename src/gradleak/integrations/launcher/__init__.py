"""The part of `gradleak run` that works inside the target's Python processes. `cli/run/` is the part outside."""
