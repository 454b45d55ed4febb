"""PyTorch devices. Nothing here imports OpenVINO."""
