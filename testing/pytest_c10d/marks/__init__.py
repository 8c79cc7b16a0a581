"""What tests declare and the run's options, which the controller and its ranks read alike."""
