"""Reruns under what a cluster varies: the plan of variations, and applying one in a rank."""
