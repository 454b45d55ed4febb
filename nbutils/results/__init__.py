"""Comparison results: running, storing, loading and ranking them."""
