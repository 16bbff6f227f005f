"""Compiles SPIR-V modules with Intel's offline GPU compiler, and remembers the results."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import intel_code
from .builder import cache
from .builder.toolchain import BuildError
from .intel_code import Code
from .intel_driver import find_driver

COMPILERS_KEPT = 4  # whose results the cache holds
_DUMPS = {"IGC_ShaderDumpEnable": "1", "IGC_ShaderDumpRegexFilter": r".*\.((visa)?asm|zeinfo)"}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str  # changes when it would make other code

    @classmethod
    def find(cls) -> "Compiler":
        """The current one, or else an installed one. Raises BuildError with why there is neither."""
        try:
            driver = find_driver()
        except BuildError as error:
            if installed := shutil.which("ocloc"):
                return cls.at(installed)
            raise BuildError(f"no ocloc is installed (see docs/install.md), and {error}") from None
        return cls(driver.ocloc(), "IGC {libigc2} with ocloc {intel-ocloc}".format_map(driver.versions()))

    @classmethod
    def at(cls, program: str) -> "Compiler":
        with tempfile.TemporaryDirectory() as folder:  # it writes its answer to a file
            run(program, "query", "OCL_DRIVER_VERSION", cwd=folder)
            version = "".join(path.read_text().strip("\0\n") for path in Path(folder).iterdir()) or f"at {program}"
        # The code generator is a library that is updated apart from ocloc.
        listed = run(shutil.which("ldconfig") or "/sbin/ldconfig", "--print-cache").stdout
        libraries = sorted({Path(path).resolve().name for path in re.findall(r"=> (\S*/libigc\.so\S*)", listed)})
        return cls((program,), " with ".join([f"ocloc {version}", *libraries]))

    def knows(self, device: str) -> bool:
        return run(*self.command, "ids", device).returncode == 0

    def compile(
        self, modules: Mapping[str, bytes], device: str, options: str, keep: Mapping[str, Path] | None = None
    ) -> dict[str, Code | str]:
        """Each kernel's code, or the compiler's complaint, by its symbol. `keep` names files for its assembly."""
        files = {symbol: self._results / _digest(device, options, module) for symbol, module in modules.items()}
        known = {} if keep else {symbol: Code(**json.loads(f.read_text())) for symbol, f in files.items() if f.exists()}
        found = self._compile({symbol: modules[symbol] for symbol in modules.keys() - known}, device, options, keep)
        for symbol, code in found.items():
            if isinstance(code, Code):  # a complaint may come from the machine, and not from the kernel
                with (
                    contextlib.suppress(OSError),
                    tempfile.NamedTemporaryFile(dir=self._results, delete=False) as draft,
                ):
                    draft.write(json.dumps(dataclasses.asdict(code)).encode())
                    draft.flush()
                    os.replace(draft.name, files[symbol])
        return {**known, **found}

    @functools.cached_property
    def _results(self) -> Path:
        readers = (Path(name).read_bytes() for name in (__file__, intel_code.__file__))
        tuning = sorted(item for item in os.environ.items() if item[0].startswith(("IGC_", "NEO")))
        folder = cache.entry(cache.root() / "audit" / _digest(self.version, tuning, *readers), lambda _: None)
        cache.prune(folder.parent, COMPILERS_KEPT)
        return folder

    def _compile(
        self, modules: Mapping[str, bytes], device: str, options: str, keep: Mapping[str, Path] | None
    ) -> dict[str, Code | str]:
        """In one process, since loading the compiler takes a third as long as compiling a small kernel."""
        if not modules:
            return {}
        with tempfile.TemporaryDirectory() as name:
            folder, jobs = Path(name), ""
            for number, module in enumerate(modules.values()):
                (folder / f"{number}.spv").write_bytes(module)
                jobs += f'-spirv_input -file {number}.spv -device {device} -options "{options}"\n'
            (folder / "jobs").write_text(jobs)
            done = run(
                *self.command, "multi", "jobs", cwd=name, env={**os.environ, **_DUMPS, "IGC_DumpToCustomDir": name}
            )
            found = {} if done.returncode else _read_dumps(folder, modules, keep)
        if len(found) == len(modules):
            return found
        if len(modules) == 1:
            complaint = " ".join(done.stdout.split()) or f"ocloc gave no code, and the status {done.returncode}"
            return dict.fromkeys(modules, complaint)
        for symbol in modules.keys() - found:  # alone, to learn whose complaint it is
            found |= self._compile({symbol: modules[symbol]}, device, options, keep)
        return found


def _read_dumps(folder: Path, modules: Mapping[str, bytes], keep: Mapping[str, Path] | None) -> dict[str, Code | str]:
    found: dict[str, Code | str] = {}
    descriptions = [path.read_text() for path in folder.glob("*.zeinfo")]  # what the driver is told of each module
    for dump in sorted(folder.glob("*_simd*.asm"), key=os.path.getmtime):  # after a spill it tries again
        assembly, virtual = dump.read_text(), dump.with_suffix(".visaasm")
        symbol = assembly.partition("\n")[0].removeprefix("//.kernel ").strip()
        if symbol in modules:  # a module with constants also gets a stub, Intel_Symbol_Table_Void_Program
            simd = int(re.findall(r"_simd(\d+)", dump.name)[0])
            description = next((text for text in descriptions if symbol in text.split()), None)
            found[symbol] = Code.read(assembly, virtual.read_text(), simd, description)
            if keep:
                for path in dump, virtual:
                    shutil.copyfile(path, f"{keep[symbol]}{path.suffix}")
    return found


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def run(
    *command: object, cwd: str | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Its messages of both kinds are in `stdout`."""
    words, output = [str(word) for word in command], subprocess.PIPE
    return subprocess.run(words, cwd=cwd, env=env, stdout=output, stderr=subprocess.STDOUT, text=True, check=False)
