"""Imports run one way, as docs/architecture.md has it."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import mmfeat

ROOT = Path(mmfeat.__file__).parent
LAYERS = ["kernels", "storage", "formats", "record", "indexing", "locator", "store", "write", "jobs"]
LAYERS += ["kaldiio", "torch", "lhotse", "cli"]


def imports():
    """For each module, the modules of the package that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")
    }
    for name, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), name.rpartition(".")[0]
                )
                for alias in node.names:
                    choices = (
                        f"{base}.{alias.name}",
                        f"{base}.{alias.name}.__init__",
                        base,
                        f"{base}.__init__",
                    )
                    found.add(next(choice for choice in choices if choice in paths))
        yield name, found


def test_no_cycle_and_no_import_from_a_higher_layer():
    graph = dict(imports())
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 50
    for name, found in graph.items():
        if (layer := name.split(".")[1]) in LAYERS:
            assert not {other.split(".")[1] for other in found} & {*LAYERS[LAYERS.index(layer) + 1 :]}, name
