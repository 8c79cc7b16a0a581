"""Follows optimizers' steps, for the rule `replicas` and for recordings."""
