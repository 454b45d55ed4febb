"""Emulates, checks and repairs OpenVINO models in float16."""
