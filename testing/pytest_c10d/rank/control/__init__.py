"""A rank's loop: it takes the controller's orders, answers them, and ends."""
