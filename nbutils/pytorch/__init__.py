"""Selects and measures PyTorch's devices, and patches Swin. Nothing here imports OpenVINO."""
