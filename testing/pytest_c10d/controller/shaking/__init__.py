"""Runs a test that has passed again, under each variation."""
