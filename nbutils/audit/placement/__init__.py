"""Finds the traffic between the host and a device in one call."""
