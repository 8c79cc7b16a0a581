"""A rank's place in its world: the group, its stores, and what a test sees of them."""
