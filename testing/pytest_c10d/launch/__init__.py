"""Making and ending ranks' processes."""
