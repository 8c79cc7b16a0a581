"""Finds deadlocks and mismatched collectives. See docs/diagnosis.md."""
