"""float16 in OpenVINO's graphs."""
