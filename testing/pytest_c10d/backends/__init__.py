"""What a backend is, what it can do, and the ones that are known."""
