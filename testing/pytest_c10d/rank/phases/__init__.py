"""Runs the phases of a test in a rank, and makes a report of each."""
