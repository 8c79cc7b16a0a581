"""A rank's process."""
