"""Adoption, which runs tests that were written for other harnesses on this plugin's ranks.

Each harness has its own file. Processes that cannot be adopted are watched instead.
"""
