"""Decides which processes a test gets, and what each process is told."""
