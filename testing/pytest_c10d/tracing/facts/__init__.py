"""Follows the program in a rank, and writes the `protocol.facts` that the training rules need."""
