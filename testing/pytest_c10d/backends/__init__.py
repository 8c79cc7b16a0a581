"""Descriptions of backends: the `Backend` class, capabilities, known failures, gloo and NCCL."""
