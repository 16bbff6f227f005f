"""`load`, `quantize` and `dequantize`."""
