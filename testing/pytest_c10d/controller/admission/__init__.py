"""Decides whether a test can run on this machine, before any rank starts."""
