"""`xpu-ops check`."""
