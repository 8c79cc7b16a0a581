"""A rank's main loop and its channel, by which it takes the controller's orders and answers."""
