"""Runs experiments, and stores, loads and ranks their results."""
