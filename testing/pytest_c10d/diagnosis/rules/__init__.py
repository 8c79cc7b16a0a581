"""Replays the ranks' calls as NCCL would run them, to find what breaks its rules."""
