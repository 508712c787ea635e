"""Takes one batch through the stages: measure, detect, diagnose."""
