"""`xpu-ops bench` and `xpu-ops bench decode`."""
