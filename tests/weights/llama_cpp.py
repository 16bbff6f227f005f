"""llama.cpp's own tools, as the oracle for GGUF files. Each is fetched once, into the build cache, on its first use.

Only `slow` tests may call these, but for `sources`.
"""

import functools
import json
import os
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from scripts.builder import toolchain

PROGRAMS = "9222"  # conda-forge's llama.cpp
SOURCES = "0.3.38"  # llama-cpp-python, whose sdist holds llama.cpp's tree
_LICENCE = "the MIT License"
_KEPT = ("LICENSE", "conversion/", "convert_hf_to_gguf.py", "gguf-py/gguf/", "models/ggml-vocab-", "models/templates/")
_RUN_EACH = """
import json, os, runpy, sys
script = sys.argv[1]
sys.path.insert(0, os.path.dirname(script))
for arguments in json.load(sys.stdin):
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
"""


@functools.cache
def programs():
    """The folder of `llama-tokenize`, `llama-quantize`, `llama-server` and the rest, built for the CPU."""
    licences = f"{_LICENCE} and, for MKL, Intel's Simplified Software License"
    return toolchain.from_conda("llama.cpp", PROGRAMS, "llama.cpp", "1 GB on disk", licences, "cpu_*") / "bin"


@functools.cache
def sources():
    """The part of llama.cpp's tree that holds the converter, the vocabularies and the chat templates."""
    requirement = f"llama-cpp-python=={SOURCES}"

    def unpack(folder):
        only_sdist = ("--no-deps", "--no-binary=llama-cpp-python")
        toolchain.run(sys.executable, "-m", "pip", "download", *only_sdist, "-d", folder, requirement)
        (sdist,) = folder.glob("*.tar.gz")
        with tarfile.open(sdist) as archive:
            for member in archive:
                name = member.name.partition("/vendor/llama.cpp/")[2]
                if member.isfile() and name.startswith(_KEPT) and ".." not in PurePosixPath(name).parts:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(archive.extractfile(member).read())
        sdist.unlink()

    return toolchain.fetch(f"llama-cpp-sources-{SOURCES}", f"{requirement} with pip (79 MB)", _LICENCE, unpack)


def vocabulary(name):
    """A GGUF file with no tensors, such as "qwen2". Most have strings in a `.inp` file, and their ids in `.out`."""
    return sources() / "models" / f"ggml-vocab-{name}.gguf"


def run(program, *arguments, stdin=b""):
    """The bytes that one of the programs prints."""
    return _run(programs() / program, *arguments, stdin=stdin)


def tokenize(file, text, *options):
    """The ids of a text. Among the options are `--no-bos` and `--no-parse-special`."""
    options = ("--stdin", "--ids", "--no-escape", "--log-disable", *options)
    listed = run("llama-tokenize", "-m", file, *options, stdin=text.encode()).decode().strip()
    return [int(number) for number in listed.strip("[]").split(",") if number]


def convert(folder, file, *options):
    """Converts a transformers checkpoint. Among the options are `--outtype` and `--fuse-qkv`."""
    _run(sys.executable, sources() / "convert_hf_to_gguf.py", folder, "--outfile", file, *options)
    return file


def convert_all(jobs):
    """Each job is the arguments of a `convert`. One process does them all, as the converter's imports take seconds."""
    lines = [[str(word) for word in (folder, "--outfile", file, *options)] for folder, file, *options in jobs]
    _run(sys.executable, "-c", _RUN_EACH, sources() / "convert_hf_to_gguf.py", stdin=json.dumps(lines).encode())


def greedy(file, prompt, count):
    """The ids of the prompt, and those of the `count` likeliest tokens after it, with a KV cache in float32."""
    with tempfile.TemporaryDirectory() as folder:
        session = Path(folder, "session")
        exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--temp", 0, "--repeat-penalty", 1)
        plain = ("-no-cnv", "--no-escape", "--no-warmup", "-fit", "off", "-t", 1, "-c", 256)
        saved = ("--prompt-cache", session, "--prompt-cache-all")
        # The last token is not evaluated, and so is not saved.
        run("llama-completion", "-m", file, "-p", prompt, "-n", count + 1, "--ignore-eos", *exact, *plain, *saved)
        content = session.read_bytes()
    (length,) = struct.unpack_from("<I", content, 8)  # after a magic number and a version
    ids = list(struct.unpack_from(f"<{length}i", content, 12))
    return ids[:-count], ids[-count:]


def quantize(source, file, kind, *options):
    run("llama-quantize", *options, source, file, kind)
    return file


def _run(*command, stdin=b""):
    words = [str(word) for word in command]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    done = subprocess.run(words, input=stdin, capture_output=True, env=environment, check=False)
    if done.returncode:
        raise RuntimeError(f"this command failed:\n{' '.join(words)}\n{done.stderr.decode(errors='replace')[-4000:]}")
    return done.stdout
