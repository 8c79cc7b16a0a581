"""Chooses the devices that a test gets, and keeps other pytest runs off those devices."""
