"""Private: finds the SYCL runtime, opens devices and calls the native library."""
