"""A rank's process: wraps torch's calls, and writes the trace."""
