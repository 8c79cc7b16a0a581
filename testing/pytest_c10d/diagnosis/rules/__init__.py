"""Pure: replays the ranks' calls as NCCL would run them, and words what breaks its rules."""
