"""OpenVINO devices, settings and checks. Nothing here imports torch."""
