"""Builds the kernels, the launchers and the Python binding into xpu_ops/_native."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from scripts.builder.native import build_native
from scripts.builder.toolchain import BuildError


class BuildNative(build_ext):
    def run(self) -> None:
        try:
            build_native(Path("sycl").resolve(), Path(self.get_ext_fullpath(self.extensions[0].name)).resolve())
        except BuildError as error:
            raise SystemExit(f"xpu_ops: {error}") from None


# Listing a file as a source puts it into the sdist.
sources = [*Path("sycl").rglob("*.?pp"), *Path("scripts/builder").glob("*.py")]
setup(
    ext_modules=[Extension("xpu_ops._native.kernels", sorted(map(str, sources)), py_limited_api=True)],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
