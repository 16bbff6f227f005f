"""The build: finds or fetches a toolchain, then compiles everything under sycl/."""
