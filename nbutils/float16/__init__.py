"""Finds and repairs what goes wrong in float16."""
