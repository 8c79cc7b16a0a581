"""Ranks on several machines, under torchrun. See docs/torchrun.md."""
