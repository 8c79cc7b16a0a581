"""Starts and ends the processes that ranks run in."""
