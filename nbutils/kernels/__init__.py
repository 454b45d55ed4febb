"""Compute kernels. Each has a reference in plain torch, and one file for each back end."""
