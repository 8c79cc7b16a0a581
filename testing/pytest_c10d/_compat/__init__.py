"""Private API of pytest, torch and Python, each in a module of its own."""
