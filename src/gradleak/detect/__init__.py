"""Trends, budgets and schedules: pure functions of numbers, without torch."""
