"""Fails if the source files of a crate import each other in a cycle.

A module's uses of its own ancestors and descendants do not count, nor does test code. An item that
is re-exported counts for the file that defines it.
"""

import collections
import graphlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ItemPath = tuple[str, ...]

USE = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([\w:{},*\s]+);")
INLINE_PATH = re.compile(r"(?<![\w$])(?:crate|super)(?:::\w+)+")
TEST_MODULE = re.compile(r"#\[cfg\((?:all\()?test.*\n(?:#.*\n)*mod \w+ \{")


def expand(tree: str) -> Iterator[str]:
    """The paths of a `use` tree, such as `a::{b, c::{d, e}}`."""
    prefixes = [""]
    for name, mark in re.findall(r"\s*([^{},]*)([{},]|$)", tree):
        if mark == "{":
            prefixes.append(prefixes[-1] + name)
        elif name:
            yield prefixes[-1] + name.strip()
        if mark == "}":
            prefixes.pop()


class Module:
    """The paths that one file names."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.imports: list[ItemPath] = []
        self.reexports: dict[str, ItemPath] = {}
        code = TEST_MODULE.split(re.sub(r"//.*", "", file.read_text()))[0]
        for visibility, tree in USE.findall(code):
            for item in expand(tree):
                text, _, alias = item.partition(" as ")
                path = tuple(text.split("::"))
                if visibility:
                    self.reexports[alias or path[-1]] = path
                else:
                    self.imports.append(path)
        rest = re.sub(r"pub\([^)]*\)", "", USE.sub("", code))
        self.imports += [tuple(it.split("::")) for it in INLINE_PATH.findall(rest)]


def resolve(crate: dict[ItemPath, Module], at: ItemPath, path: ItemPath) -> ItemPath:
    """The module that defines what the module `at` calls `path`. For another crate, it is `at`."""
    for name in path:
        if name == "crate":
            at = ()
        elif name == "super":
            at = at[:-1]
        elif (*at, name) in crate:
            at = (*at, name)
        elif name != "self":
            origin = crate[at].reexports.get(name) if at in crate else None
            is_renamed = origin is not None and origin[0] != name
            return resolve(crate, at, origin) if origin and is_renamed else at
    return at


def find_cycle(crate: dict[ItemPath, Module]) -> list[Path]:
    """The files of one cycle, each of which is imported by the next."""
    graph: graphlib.TopologicalSorter[Path] = graphlib.TopologicalSorter()
    for name, module in crate.items():
        for other in {resolve(crate, name, path) for path in module.imports}:
            shared = min(len(name), len(other))
            if name[:shared] != other[:shared]:
                graph.add(module.file, crate[other].file)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def main() -> None:
    crates: dict[str, dict[ItemPath, Module]] = collections.defaultdict(dict)
    listing = subprocess.check_output(["git", "ls-files", "*/src/*.rs"], text=True)
    for file in listing.splitlines():
        folder, _, inner = file.removesuffix(".rs").partition("/src/")
        name = tuple(it for it in inner.split("/") if it not in ("mod", "lib", "main"))
        if "tests" not in name and "fuzzing" not in name:
            crates[folder][name] = Module(Path(file))
    cycles = [cycle for crate in crates.values() if (cycle := find_cycle(crate))]
    for cycle in cycles:
        print("import cycle:", " -> ".join(map(str, reversed(cycle))))
    sys.exit(bool(cycles))


if __name__ == "__main__":
    main()
