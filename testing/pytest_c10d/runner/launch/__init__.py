"""The ways to make a rank's process, as the controller sees them."""
