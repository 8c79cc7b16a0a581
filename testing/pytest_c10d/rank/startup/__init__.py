"""Turns a new process into a rank, or into a server that ranks are forked from."""
