"""Sana text-to-image: finding a model, converting it and running it on OpenVINO."""
