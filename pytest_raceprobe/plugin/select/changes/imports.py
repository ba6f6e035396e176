"""Which of a checkout's files an import leads to, directly and through others."""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_raceprobe.plugin.select.changes.definitions import STAR, Definitions, Import

# In a command line, or in source for a new interpreter.
_MODULE_OR_SCRIPT = re.compile(r"(?:\bimport|\bfrom|-m)\s+([\w.]+)|([\w./]+\.py)\b")
_FROM_IMPORT = re.compile(r"\bfrom\s+(\w[\w.]*)\s+import\s+([\w, ]+)")


class ImportGraph:
    """Reads files, and imports none: a test may import a module only in a child."""

    def __init__(self, python_files: Iterable[Path]) -> None:
        self._files = set(python_files)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for file in sorted(self._files):
            for name in self.names_of(file):
                self._by_name[name].append(file)
        self.read_so_far: dict[Path, Definitions] = {}
        self._direct = functools.cache(self._imported_by)
        self.distances = functools.cache(self._distances)

    def __contains__(self, file: Path) -> bool:
        return file in self._files

    def definitions(self, file: Path) -> Definitions:
        if file not in self.read_so_far:
            self.read_so_far[file] = _read(file)
        return self.read_so_far[file]

    def names_of(self, file: Path) -> Iterator[str]:
        """Each name that it has if a folder above it, which is no package, is on sys.path."""
        module = file.parent if file.stem == "__init__" else file.with_suffix("")
        for folder in module.parents:
            if folder / "__init__.py" not in self._files:
                yield ".".join(module.relative_to(folder).parts)

    def named_by(self, text: str, file: Path) -> list[Path]:
        """The files that a string names, as for `python -m`, a script or import_module."""
        found = []
        for word in (text, *map("".join, _MODULE_OR_SCRIPT.findall(text))):
            module = word.removesuffix(".py").replace("/", ".").lstrip(".")
            found += self._modules(module, file) + self._modules(f"{module}.__main__", file)
        for module, names in _FROM_IMPORT.findall(text):
            for name in names.replace(",", " ").split():
                found += self._modules(f"{module}.{name}", file)
        return found

    def resolve(
        self, imported: Import, file: Path, seen: frozenset[Path] = frozenset()
    ) -> list[Path]:
        """The files that an import in `file` binds a name to, or to a part of."""
        module, name, level = imported
        if name and (submodules := self._modules(f"{module}.{name}".strip("."), file, level)):
            return submodules
        found = self._modules(module, file, level)
        for package in [one for one in found if one not in seen]:
            # A package's __init__ imports everything, and only passes this name on.
            definitions = self.definitions(package)
            if name != STAR and name in definitions.bound - definitions.defined:
                found.remove(package)
                for source in definitions.imports[name]:
                    found += self.resolve(source, package, seen | {package})
        return found

    def _modules(self, name: str, file: Path, level: int = 0) -> list[Path]:
        if level:
            stem = file.parents[min(level, len(file.parents)) - 1].joinpath(*name.split("."))
            return [one for one in (stem / "__init__.py", Path(f"{stem}.py")) if one in self._files]
        found = self._by_name.get(name, [])
        if not found or name.partition(".")[0] in sys.stdlib_module_names:
            return []
        # Of several files with one name, it's the one that is loaded, or else the one beside it.
        loaded = loaded_file(name)
        return (
            [one for one in found if one == loaded]
            or [one for one in found if one.parent == file.parent]
            or found[:]
        )

    def _imported_by(self, file: Path) -> set[Path]:
        definitions = self.definitions(file)
        imports = {one for some in definitions.imports.values() for one in some}
        found = {found for one in imports for found in self.resolve(one, file)}
        # A lazy package, or a table of backends, has its modules' names in strings.
        for text in {one for some in definitions.strings.values() for one in some}:
            parts = text.lstrip(".").partition(":")[0].split(".")
            if all(map(str.isidentifier, parts)):
                name = ".".join(parts)
                found.update(self._modules(name, file) if len(parts) > 1 else ())
                if file.stem == "__init__" or text.startswith("."):
                    level = max(1, len(text) - len(text.lstrip(".")))
                    found.update(self._modules(name, file, level))
        return found

    def _distances(self, file: Path) -> dict[Path, int]:
        """Each file that this one leads to, with the number of imports on the way."""
        distances, queue = {file: 0}, [file]
        for one in queue:
            for other in self._direct(one) - distances.keys():
                distances[other] = distances[one] + 1
                queue.append(other)
        return distances


def loaded_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def _read(file: Path) -> Definitions:
    try:
        return Definitions(file.read_bytes())
    except (SyntaxError, ValueError, OSError, RecursionError):
        return Definitions(b"")  # such as a template, or a file that was deleted
