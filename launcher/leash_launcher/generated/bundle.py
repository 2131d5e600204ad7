"""The bundle: one file with a loader, followed by the bytecode of each module.

A wrapper maps it at start-up, so a teardown needs neither the installation nor the state
directory. A module uses no memory until it is imported.
"""

import marshal
import sysconfig
from importlib.machinery import SourceFileLoader
from pathlib import Path

from . import LOADER_BYTES, list_source_files

_STANDARD_MODULES = ("annotationlib", "ast", "dataclasses", "enum", "keyword", "reprlib", "types")
"""What a teardown needs from the standard library's directory, which an upgrade may remove."""

_LOADER = """
import gc, marshal, mmap, sys
gc.set_threshold(100_000)  # no collection during start-up
sys.path.append({runtime_path!a})
sys.modules.update({absent_modules!a})

class BundleImporter:
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    index = {index!a}

    def find_spec(self, name, path, target=None):
        if name in self.index:
            return type(sys.__spec__)(name, self, is_package=self.index[name][0])

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        _, start, end = self.index[module.__name__]
        exec(marshal.loads(self.content[start:end]), vars(module))

sys.meta_path.insert(0, BundleImporter())
"""


def find_modules(package_paths: list[str]) -> dict[str, Path]:
    """Return the source file of each module of these packages, by module name."""
    modules = {}
    for package_path in package_paths:
        for path in map(Path, list_source_files([package_path])):
            parts = path.relative_to(Path(package_path).parent).with_suffix("").parts
            modules[".".join(parts).removesuffix(".__init__")] = path
    return modules


def build_bundle(package_paths: list[str], runtime_path: Path, absent_modules: list[str]) -> bytes:
    """Its loader makes the packages importable, and the libraries that are in `runtime_path`.

    An import of one of `absent_modules` fails without a search.
    """
    modules = {n: Path(sysconfig.get_path("stdlib"), f"{n}.py") for n in _STANDARD_MODULES}
    index, body = {}, bytearray()
    for name, path in (modules | find_modules(package_paths)).items():
        start = LOADER_BYTES + len(body)
        body += marshal.dumps(SourceFileLoader(name, str(path)).get_code(name))
        index[name] = path.stem == "__init__", start, LOADER_BYTES + len(body)
    source = _LOADER.format(
        runtime_path=str(runtime_path), absent_modules=dict.fromkeys(absent_modules), index=index
    )
    loader = marshal.dumps(compile(source, "<bundle>", "exec"))
    assert len(loader) <= LOADER_BYTES
    return loader.ljust(LOADER_BYTES) + body
