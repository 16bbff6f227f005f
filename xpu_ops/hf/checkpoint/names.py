"""What the name of a model stands for: a folder, a file, a repository on the Hub, or one GGUF file in either."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ...weights.formats.stored import MissingFile, refusal
from .sources import HUB_OPTIONS, Repository

_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_VARIANT = re.compile(r"ud|i1|of|\d{5}")  # words of a name that tell no model from another
_COMPANION = re.compile("mmproj|^imatrix", re.IGNORECASE)  # GGUF files that hold no language model


def locate(name: str, options: dict[str, Any]) -> Repository:
    """Takes the Hub's options out of `options`, and puts `gguf_file` there if the name gives one."""
    where, choice = split_name(name)
    path = Path(where)
    if path.is_file():
        if path.suffix in (".safetensors", ".bin", ".json") and not is_gguf(path):
            raise ValueError(f"load: expected a folder or a GGUF file, got {name}: pass its folder")
        where, options["gguf_file"] = str(path.parent), path.name
    elif path.is_dir():
        where = str(path)
    elif is_path(where):
        raise MissingFile(f"there is no file or folder {where}")
    source = Repository(where, {key: options.pop(key) for key in HUB_OPTIONS if options.get(key) is not None})
    if choice:
        if options.get("gguf_file"):
            raise ValueError(f"load: {name} picks a GGUF file already: drop gguf_file")
        options["gguf_file"] = choice if choice.lower().endswith(".gguf") else _file_of_type(source, choice)
    return source


def locate_base(source: Repository, adapter: Mapping[str, Any], options: dict[str, Any]) -> Repository:
    """The base model that an adapter's settings name. It treats `options` as `locate` does."""
    if not isinstance(name := adapter.get("base_model_name_or_path"), str) or not name or name == source.name:
        raise refusal("adapter_config.json", f"expected a base_model_name_or_path, got {name!r}")
    options |= {key: value for key, value in source.options.items() if key not in ("revision", "subfolder")}
    return locate(name, options)


def name_of(source: Repository, gguf_file: str) -> str:
    """One by which `locate` finds that file again."""
    file = PurePosixPath(source.options.get("subfolder") or "", gguf_file)
    return str(Path(source.name, file)) if Path(source.name).is_dir() else f"{source.name}:{file}"


def split_name(name: str) -> tuple[str, str]:
    """The path or the name on the Hub, and the file or the type after its colon, if it has one."""
    name = os.path.expanduser(name)
    where, _, choice = name.rpartition(":")
    if not (where and choice) or os.path.exists(name) or (is_path(where) and not os.path.isdir(where)):
        return name, ""
    return where, choice


def is_path(name: str) -> bool:
    """Whether it is, or can only be meant as, a path on this machine."""
    is_spelled_so = name.startswith((".", "/")) or name.count("/") > 1 or name.lower().endswith(".gguf")
    return is_spelled_so or os.path.exists(name)


def is_gguf(path: Path) -> bool:
    """By its suffix, or by its content: Ollama names its files by their hashes."""
    if path.suffix.lower() == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _file_of_type(source: Repository, kind: str) -> str:
    """The GGUF file, or the first shard, that has a type such as Q4_K_M in its name."""
    files = [PurePosixPath(file) for file in sorted(source.files()) if file.lower().endswith(".gguf")]
    models = [file for file in files if not (_LATER_SHARD.search(file.name) or _COMPANION.search(file.name))]
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(kind)}[-.]", re.IGNORECASE)
    found = {str(file): set(re.split("[-./]", str(file).lower())) for file in models if pattern.search(file.name)}
    # Beside m-Q4_K_M.gguf there may be m-UD-Q4_K_M.gguf, or the same model in shards. The plainest name is meant.
    plainest = [file for file, words in found.items() if all(words <= others for others in found.values())]
    if len(plainest) == 1 and all(map(_VARIANT.fullmatch, set.union(*found.values()) - found[plainest[0]])):
        return plainest[0]
    if found:
        raise refusal(source.name, f"it has several {kind} files: put one after the colon, of {', '.join(found)}")
    present = f"it has {', '.join(map(str, models))}" if models else "it has no GGUF model at all"
    raise MissingFile(f"{source.name} has no GGUF file of the type {kind}: {present}")
