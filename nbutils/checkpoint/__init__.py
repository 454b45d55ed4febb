"""Converts a checkpoint to int8 or int4 with little memory, and loads the result."""
