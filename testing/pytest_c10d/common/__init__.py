"""The abstract bases."""
