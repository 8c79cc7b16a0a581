"""What a test declares, read alike by the controller and its ranks."""
