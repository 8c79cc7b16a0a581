"""A rank's end of the rules of training: it follows the program, and writes `protocol.facts`."""
