"""Sets up Intel's current GPU driver and compiler in the cache, and prints their versions. It needs no Intel GPU.

They come from the unstable suite of this machine's Debian mirror, and nothing is installed system-wide. Given a family
and Python's arguments, it runs Python with two such GPUs, which build kernels and accept launches but execute nothing.
"""

import argparse
import json
import os
import platform
import pwd
import shutil
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.builder import cache
from scripts.builder.toolchain import BuildError, fetch, run

PACKAGES = {
    "libze-intel-gpu1": "Level Zero driver",
    "libze1": "Level Zero loader",
    "libigc2": "compiler",
    "libigdfcl2": "compiler front end",
    "intel-ocloc": "ocloc",
}
# The driver's names for them.
FAMILIES = {
    "bmg": "Battlemage",
    "dg2": "Arc A-series",
    "lnl": "Lunar Lake",
    "mtl": "Meteor Lake",
    "arl": "Arrow Lake",
    "ptl": "Panther Lake",
    "pvc": "Data Center GPU Max",
}
# The driver's own settings, for its tests.
_NO_CARD = {
    "NEOReadDebugKeys": "1",
    "CreateMultipleRootDevices": "2",
    "HardwareInfoOverride": "5x4x8",  # slices, sub-slices and vector engines, as in an Arc B580
    "SetCommandStreamReceiver": "5",  # drops what is submitted
    # Debian's build lacks the library that captures submissions, and the bindless heaps need that library.
    "UseAubStream": "0",
    "UseBindlessMode": "0",
    "UseExternalAllocatorForSshAndDsh": "0",
}
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"


@dataclass(frozen=True)
class Driver:
    folder: Path

    @property
    def libraries(self) -> Path:
        return self.folder / _LIBRARIES

    def versions(self) -> dict[str, str]:
        """By Debian package."""
        return json.loads((self.folder / "versions.json").read_text())

    def ocloc(self) -> tuple[str, ...]:
        return (*self._loader(self.libraries), str(min(self.folder.glob("usr/bin/ocloc*"))))

    def python(self, *folders: Path) -> tuple[str, ...]:
        """This interpreter's command. It looks for libraries in `folders` before the driver's."""
        loader = self._loader(*folders, self.libraries)
        return (*loader, "--argv0", sys.executable, os.path.realpath(sys.executable))

    def environment(self, family: str) -> dict[str, str]:
        """What makes `python` see two GPUs of the family, and no other."""
        only_ours = {"ZE_ENABLE_ALT_DRIVERS": str(self._shim()), "ZE_ENABLE_LOADER_DRIVER_DDI_PATH": "0"}
        built = cache.entry(self.folder / "kernels", lambda _: None)
        own_cache = {"NEO_CACHE_PERSISTENT": "1", "NEO_CACHE_DIR": str(built)}
        return {**os.environ, **_NO_CARD, **only_ours, **own_cache, "ProductFamilyOverride": family}

    def _shim(self) -> Path:
        source, driver = Path(__file__).with_suffix(".c"), self.libraries / "libze_intel_gpu.so.1"
        command = (os.environ.get("CC", "gcc"), "-shared", "-fPIC", source, "-Wl,--no-as-needed", driver, "-o")

        def build(draft: Path) -> None:
            run(*command, draft / "shim.so")

        return cache.entry(self.folder / f"shim-{zlib.crc32(source.read_bytes()):08x}", build) / "shim.so"

    def _loader(self, *folders: Path) -> tuple[str, ...]:
        # The packages need their suite's glibc, which only its own dynamic loader can start.
        return str(self.libraries / "ld-linux-x86-64.so.2"), "--library-path", os.pathsep.join(map(str, folders))

    def __str__(self) -> str:
        return ", ".join(f"{PACKAGES[package]} {version}" for package, version in self.versions().items())


def find_driver() -> Driver:
    """Fetches it once. Raises BuildError where it cannot be had."""
    what = "Intel's GPU driver and compiler from Debian unstable (80 MB, 350 MB on disk)"
    return Driver(fetch("intel-driver", what, "the MIT licence, and others for the libraries they need", _download))


def debian_mirror() -> str:
    if not shutil.which("apt-get") or not _KEYRING.exists():
        raise BuildError("it takes apt and Debian's keyring, which this system lacks")
    suites = {platform.freedesktop_os_release().get("VERSION_CODENAME"), "stable", "testing", "unstable", "sid"}
    sources = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
    for address, suite, *component in map(str.split, sources.splitlines()):
        if "debian" in address and suite in suites and component == ["main"]:
            return address
    raise BuildError("apt's sources name no Debian mirror")


def _download(folder: Path) -> None:
    versions = {}
    with tempfile.TemporaryDirectory(dir=folder) as name:
        apt = _private_apt(Path(name))
        run(*apt, "update", "--error-on=any")
        run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *PACKAGES)
        for archive in Path(name).glob("*.deb"):
            run("dpkg-deb", "--extract", archive, folder)
            package, version = run("dpkg-deb", "--show", archive).split()
            versions[package] = version
    (folder / "versions.json").write_text(json.dumps({package: versions[package] for package in PACKAGES}))


def _private_apt(home: Path) -> tuple[object, ...]:
    """An apt-get that keeps all its state in `home`, and takes nothing for installed. The system's proxies apply."""
    (home / "partial").mkdir()
    (home / "lists/partial").mkdir(parents=True)
    (home / "sources.list").write_text(f"deb [arch=amd64 signed-by={_KEYRING}] {debian_mirror()} unstable main\n")
    settings = {
        "Dir::Etc::SourceList": home / "sources.list",
        "Dir::State::Lists": home / "lists",
        **dict.fromkeys(("Dir::State", "Dir::Cache", "Dir::Cache::Archives"), home),
        **dict.fromkeys(("Dir::Etc::SourceParts", "Dir::Etc::Preferences", "Dir::Etc::PreferencesParts"), os.devnull),
        "Dir::State::status": os.devnull,
        "Debug::NoLocking": "true",
        "Acquire::Languages": "none",
        "APT::Sandbox::User": pwd.getpwuid(os.getuid()).pw_name,  # apt's own user cannot write to the cache
    }
    # The hooks of an update would change the system's files.
    cleared = "#clear APT::Update;\n#clear APT::Default-Release;\n"
    (home / "apt.conf").write_text(cleared + "".join(f'{key} "{value}";\n' for key, value in settings.items()))
    return "apt-get", "--quiet", "--config-file", home / "apt.conf"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", choices=FAMILIES)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
    options = parser.parse_args()
    try:
        driver = find_driver()
    except BuildError as error:
        sys.exit(f"xpu_ops: {error}")
    if options.family:
        command = (*driver.python(), *options.arguments)
        os.execve(command[0], command, driver.environment(options.family))
    print(f"{driver.folder}: {driver}")


if __name__ == "__main__":
    main()
