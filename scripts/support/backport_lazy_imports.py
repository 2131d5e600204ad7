"""Usage: backport_lazy_imports.py PACKAGE_DIRECTORY...

Rewrites installed modules in place, so that Python 3.14 defers the imports in `__lazy_modules__`
as 3.15 does. Otherwise every `acp-leash` command under Wine would import the ACP SDK, which takes
seconds.
"""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

RUNTIME_SOURCE = """
__deferred__ = {}

def __resolve__(*names):
    for name in names:
        if name in __deferred__ and name not in globals():
            exec(__deferred__[name], globals())

def __getattr__(name):
    if name not in __deferred__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    __resolve__(name)
    return globals()[name]
"""


class ImportDeferrer(ast.NodeTransformer):
    """Replaces each lazy import statement with an entry in `__deferred__` for each name."""

    def __init__(self, package, lazy_modules):
        self.package, self.lazy_modules, self.deferred_names = package, lazy_modules, set()

    def visit_Import(self, node):
        return [self.defer_import(ast.Import([alias]), alias.name) for alias in node.names]

    def visit_ImportFrom(self, node):
        module = resolve_name("." * node.level + (node.module or ""), self.package)
        return [self.defer_import(ast.ImportFrom(module, [each], 0), module) for each in node.names]

    def visit_Try(self, node):
        """An import in a `try` block is eager."""
        return node

    def defer_import(self, statement, module):
        if module not in self.lazy_modules:
            return statement
        [alias] = statement.names
        self.deferred_names.add(name := alias.asname or alias.name.partition(".")[0])
        return ast.parse(f"__deferred__[{name!r}] = {ast.unparse(statement)!r}").body[0]


class UseResolver(ast.NodeTransformer):
    """Replaces each use of a deferred NAME with `(__resolve__("NAME"), NAME)[1]`."""

    def __init__(self, deferred_names):
        self.deferred_names = deferred_names

    def visit_Name(self, node):
        return self.prepend_resolution(node, [node]) if isinstance(node.ctx, ast.Load) else node

    def visit_Match(self, node):
        """A pattern cannot contain a call, so its names are resolved with the subject."""
        patterns = [case.pattern for case in node.cases]
        for case in node.cases:
            case.pattern = ast.MatchAs()
        self.generic_visit(node)
        for case, pattern in zip(node.cases, patterns, strict=True):
            case.pattern = pattern
            node.subject = self.prepend_resolution(node.subject, ast.walk(pattern))
        return node

    def prepend_resolution(self, expression, nodes):
        names = sorted({n.id for n in nodes if isinstance(n, ast.Name)} & self.deferred_names)
        call = ast.Call(ast.Name("__resolve__"), list(map(ast.Constant, names)))
        return (
            ast.Subscript(ast.Tuple([call, expression]), ast.Constant(1)) if names else expression
        )


def backport_module(path, package):
    tree = ast.parse(path.read_bytes())
    for index, node in enumerate(tree.body):
        if ast.unparse(node).startswith("__lazy_modules__ ="):
            lazy_modules = eval(ast.unparse(node.value), {"__name__": package})
            deferrer = ImportDeferrer(package, lazy_modules)
            UseResolver(deferrer.deferred_names).visit(deferrer.visit(tree))
            tree.body[index : index + 1] = ast.parse(RUNTIME_SOURCE).body
            path.write_text(ast.unparse(tree))
            return


for directory in map(Path, sys.argv[1:]):
    for path in directory.rglob("*.py"):
        backport_module(path, ".".join(path.parent.relative_to(directory.parent).parts))
