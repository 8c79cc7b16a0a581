"""Ranks on several machines. See docs/torchrun.md."""
