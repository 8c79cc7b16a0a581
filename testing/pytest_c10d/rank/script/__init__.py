"""The code that the runner adds to a script's interpreter. None of it imports pytest."""
