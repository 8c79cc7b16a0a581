"""Ranks for an ordinary test: a function or a script, run when the test asks."""
