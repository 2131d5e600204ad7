"""No module of the product is part of an import cycle, counting lazy imports too."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import REPOSITORY_ROOT


def find_module_paths():
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for package in REPOSITORY_ROOT.glob("*/leash_*")
        for path in package.rglob("*.py")
    }


def list_imported_names(name, path):
    """Yield each imported name with its fallback: `from a import b` names a.b, or else a."""
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{base}.{alias.name}", base) for alias in node.names)


def test_import_graph_is_acyclic():
    paths = find_module_paths()
    graph = {
        name: {
            submodule if submodule in paths else parent
            for submodule, parent in list_imported_names(name, path)
        }
        & paths.keys()
        for name, path in paths.items()
    }
    assert "leash_wrapper.keeper" in graph["leash_wrapper.front"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules
