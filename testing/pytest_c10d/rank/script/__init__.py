"""What is added to a script's interpreter. None of it imports pytest."""
