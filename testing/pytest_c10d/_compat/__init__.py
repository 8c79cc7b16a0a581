"""The uses of the private API of pytest, torch and Python, kept in modules of their own."""
