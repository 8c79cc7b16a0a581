"""The code that runs in templates and ranks."""
