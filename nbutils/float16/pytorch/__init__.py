"""Checks and repairs PyTorch models in float16."""
