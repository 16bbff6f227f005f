"""The package's imports run one way, and each of its classes has a name of its own."""

import ast
import graphlib
import importlib.util
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import xpu_ops

PACKAGE = Path(xpu_ops.__file__).parent
# From the bottom up. A module is in the layer with the longest pattern that matches it, and imports from no later one.
LAYERS = [
    "runtime*",
    "ops*",
    "weights*",
    "weights.formats*",
    "decode*",
    "engine*",
    "hf.*",
    "hf.probe*",
    "hf.decoding*",
    "hf.serving*",
    "hf.patching",
    "hf.checkpoint*",
    "hf",
    "",
    "ipex*",
    "server*",
    "tools*",
    "tools.bench*",
    "tools.check*",
    "tools.commands*",
    "cli",
    "__main__",
]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


PATHS = {name_of(path): path for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in PATHS.items()}


def imports_of(module):
    """Those inside functions too."""
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in PATHS else base for alias in node.names)


OWN_IMPORTS = {module: set(imports_of(module)) & PATHS.keys() for module in PATHS}


def layer_of(module):
    name = module.removeprefix("xpu_ops").removeprefix(".")
    return LAYERS.index(max((pattern for pattern in LAYERS if fnmatch(name, pattern)), key=len))


def test_no_module_imports_from_a_layer_above():
    pairs = [(module, other) for module, others in OWN_IMPORTS.items() for other in others]
    assert len(pairs) > 300 and [(a, b) for a, b in pairs if layer_of(b) > layer_of(a)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(OWN_IMPORTS).static_order())) == len(PATHS)


def test_only_hf_and_what_is_above_it_know_transformers():
    users = [module for module in PATHS if any(name.startswith("transformers") for name in imports_of(module))]
    assert min(map(layer_of, users)) >= LAYERS.index("hf.*")


def test_no_two_classes_share_a_name():
    """IPEX chose the names under `ipex`."""
    nodes = [node for module, tree in TREES.items() if ".ipex" not in module for node in tree.body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []
