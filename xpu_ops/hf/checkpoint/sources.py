"""Finding a checkpoint's files, in a folder or on the Hub, and reading what they hold without their tensors."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...weights.formats import auto_round, awq, compressed_tensors, gptq, mxfp4
from ...weights.formats.pickles import pickled_tensors_in
from ...weights.formats.safetensors import safetensors_in
from ...weights.formats.stored import Checkpoint, MissingFile, check_has_content, refusal
from ..staging import NAMED_WEIGHTS

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

_METHODS: dict[str, Callable[[Checkpoint, Mapping[str, Any]], None]] = {
    "gptq": gptq.convert,
    "awq": awq.convert,
    "auto-round": auto_round.convert,
    "intel/auto-round": auto_round.convert,
    compressed_tensors.METHOD: compressed_tensors.convert,
    "mxfp4": mxfp4.convert,
}
# Early GPTQ and AWQ checkpoints have their settings in a file of their own.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class MissingWeights(MissingFile):
    pass


@dataclass(frozen=True)
class Repository:
    """A folder, or a name on the Hub."""

    name: str
    options: dict[str, Any]
    """Some of HUB_OPTIONS."""

    def find(self, file: str) -> Path | None:
        """Downloads it if need be."""
        if Path(self.name).is_dir():
            path = Path(self.name, self.options.get("subfolder") or "", file)
            return path if path.is_file() else None
        from transformers.utils import cached_file

        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)
        return Path(found) if found else None

    def files(self) -> list[str]:
        """The names of all its files. If the Hub cannot be reached, of those that were downloaded before."""
        subfolder = self.options.get("subfolder") or ""
        if Path(self.name).is_dir():
            return _files_under(Path(self.name, subfolder))
        import huggingface_hub as hub

        revision, problem = self.options.get("revision"), "local_files_only is set"
        if not self.options.get("local_files_only"):
            try:
                paths = map(Path, hub.list_repo_files(self.name, revision=revision, token=self.options.get("token")))
                return [path.relative_to(subfolder).as_posix() for path in paths if path.is_relative_to(subfolder)]
            except Exception as error:  # its releases use three HTTP libraries, whose errors share no type
                problem = " ".join(str(error).split()) or type(error).__name__
        try:
            cache = self.options.get("cache_dir")
            folder = hub.snapshot_download(
                self.name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            raise MissingFile(f"{self.name} is no folder here, and the Hub did not list its files: {problem}") from None
        return _files_under(Path(folder, subfolder))

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise MissingFile(f"{self.name} has no file {file}")

    def read_json(self, file: str) -> dict[str, Any] | None:
        if not (path := self.find(file)):
            return None
        check_has_content(path)
        try:
            content = json.loads(path.read_bytes())  # which takes a byte-order mark
        except ValueError as error:
            raise refusal(path, f"it is no JSON: {error}") from None
        if not isinstance(content, dict):
            raise refusal(path, f"expected a JSON object, got {type(content).__name__}")
        return content

    def shards(self, file: str, variant: str | None) -> list[Path]:
        """The file, or else those that its index names."""

        def varied(name: str) -> str:
            return re.sub(r"(?=\.\w+$)", lambda _: f".{variant}", name) if variant else name

        if path := self.find(varied(file)):
            return [path]
        return self._indexed(index) if self.find(index := varied(f"{file}.index.json")) else []

    def named_shards(self, file: object) -> list[Path]:
        """For the file or the index that config.json names."""
        if not isinstance(file, str):
            raise refusal("config.json", f"expected {NAMED_WEIGHTS} to name a file, got {file!r}")
        path = self._require_within("config.json", file)
        return self._indexed(file) if file.endswith(".index.json") else [path]

    def _indexed(self, index: str) -> list[Path]:
        names = (self.read_json(index) or {}).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise refusal(index, "expected a weight_map from tensors to files")
        return [self._require_within(index, name) for name in sorted(set(names.values()))]

    def _require_within(self, naming_file: str, file: str) -> Path:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise refusal(naming_file, f"it names {file}, which is outside the checkpoint")
        return self.require(file)


def _files_under(folder: Path) -> list[str]:
    """Publishers give a split file a folder of its own, and go no deeper."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


@dataclass(frozen=True)
class WeightFiles:
    """Which of a source's files hold the weights."""

    named: object
    """What config.json gives as `transformers_weights`, or None."""
    variant: str | None
    allows_pickles: bool
    weights_only: bool


def is_readable(settings: Mapping[str, Any] | None) -> bool:
    """Whether a `quantization_config` is none, or of a method that `load` reads."""
    if not settings or not isinstance(settings, Mapping):
        return True
    return _method(settings) in _METHODS and not _needs_newer_transformers(settings)


def is_transformers_4() -> bool:
    """Only the experts of transformers 5 can be low-bit stacks."""
    import transformers

    return transformers.__version__.startswith("4.")


def _needs_newer_transformers(settings: Mapping[str, Any]) -> bool:
    return _method(settings) == "mxfp4" and is_transformers_4()


def check_method(settings: Mapping[str, Any] | None) -> None:
    if settings and not isinstance(settings, Mapping):
        raise refusal("quantization_config", f"expected a JSON object, got {settings!r}")
    if settings and _needs_newer_transformers(settings):
        raise refusal("quantization_config", "experts in MXFP4 need transformers 5: pip install -U transformers")
    if settings and not is_readable(settings):
        raise refusal(
            "quantization_config", f"expected a quant_method of {', '.join(_METHODS)}, got {_method(settings)!r}"
        )
    _check_numbers(settings or {})


def _check_numbers(settings: Mapping[str, Any], names: tuple[str, ...] = ("bits", "act_bits")) -> None:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            _check_numbers(value, (*names, "num_bits", "group_size") if key == "config_groups" else names)
        elif key in names and not isinstance(value, (int, float, type(None))):
            raise refusal(
                "quantization_config", f"expected {key} to be a number, got the {type(value).__name__} {value!r}"
            )


def _method(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method")
    return str(getattr(method, "value", method)).lower()


def read_checkpoint(source: Repository, settings: Mapping[str, Any] | None, files: WeightFiles) -> Checkpoint:
    """The tensors, with each packed matrix as one `weight`."""
    check_method(settings)  # before the download
    if files.named is not None:
        paths = source.named_shards(files.named)
    else:
        paths = source.shards("model.safetensors", files.variant)
        paths = paths or (source.shards("pytorch_model.bin", files.variant) if files.allows_pickles else [])
    if not paths:
        raise MissingWeights(
            f"{source.name} has no model.safetensors. "
            "For a GGUF file pass gguf_file; to allow pytorch_model.bin, a pickle, pass use_safetensors=False."
        )
    checkpoint: Checkpoint = {}
    for path in paths:
        is_pickle = files.allows_pickles and path.suffix == ".bin"
        checkpoint |= pickled_tensors_in(path, files.weights_only) if is_pickle else safetensors_in(path)
    if not settings and (packed := next((n for n in checkpoint if n.endswith((".qweight", ".weight_packed"))), None)):
        settings = _separate_settings(source)
        if not settings:
            raise refusal(packed, "it is packed, but config.json has no quantization_config")
        check_method(settings)
    if settings:
        _METHODS[_method(settings)](checkpoint, settings)
    return checkpoint


def _separate_settings(source: Repository) -> dict[str, Any] | None:
    for file, method in _SETTINGS_FILES.items():
        if settings := source.read_json(file):
            return {"quant_method": method, **{_AWQ_NAMES.get(key, key): value for key, value in settings.items()}}
    return None
