"""Private: what the `xpu-ops` commands do. No op imports anything from here."""
