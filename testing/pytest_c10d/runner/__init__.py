"""Runs a test on its ranks and merges what they report. See docs/architecture.md."""
