"""Records a program's optimizer steps, and compares two recordings."""
