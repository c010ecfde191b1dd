"""Rules of the source tree that import-linter cannot state."""

import ast
from collections import defaultdict
from pathlib import Path

import clustersession
from clustersession.model import registry

PACKAGE = Path(clustersession.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_no_two_classes_have_one_name():
    files = defaultdict(list)
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_nothing_tests_for_the_name_of_another_folders_runtime():
    names, found = set(registry.names("runtimes")), []
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare | ast.MatchValue):
                words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                found += [f"{path}:{node.lineno}" for _ in words & names - set(path.parts)]
    assert found == []
