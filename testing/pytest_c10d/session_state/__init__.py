"""Brings what ranks gather for a `pytest_sessionfinish` hook to the process where that hook runs.

Such a hook may judge the run, or delete files, by state that tests and fixtures have filled.
"""
