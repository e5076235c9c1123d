"""The package's layering: imports point down, and form no cycle. Imports for type checking count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "specalign"
LAYERS = [
    "api",
    "cli",
    "stages",
    "generation",
    "export",
    "workspace",
    "planning",
    "config",
    "training",
    "evaluation",
    "drafters",
    "engines",
    "decoding",
    "data",
    "target",
    "distributed",
    "kernels",
    "utils",
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The package's modules that this one imports, anywhere in its file."""
    imported = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            imported |= {name if name in MODULES else node.module for name in names}
    # The root holds the version, and imports the public names only when they are asked for.
    return {name for name in imported if name.startswith("specalign.")}


def test_the_top_level_holds_only_the_layers():
    entries = {path.name for path in PACKAGE.iterdir()} - {"__pycache__"}
    assert entries == {*LAYERS, "__init__.py", "__main__.py", "py.typed"}


def test_every_imported_module_exists():
    assert {name for module in MODULES for name in imported_by(module)} - MODULES.keys() == set()


def test_imports_point_down():
    for module in MODULES.keys() - {"specalign", "specalign.__main__"}:
        layers_above = LAYERS[: LAYERS.index(module.split(".")[1])]
        upward = [name for name in imported_by(module) if name.split(".")[1] in layers_above]
        assert upward == [], module


def test_imports_form_no_cycle():
    order = list(TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order())
    assert sorted(order) == sorted(MODULES)


def test_nothing_outside_a_methods_folder_imports_it():
    for module in MODULES:
        own_folder = module.split(".")[:4]
        of_methods = [name for name in imported_by(module) if name.startswith("specalign.drafters.methods.")]
        assert [name for name in of_methods if name.split(".")[:4] != own_folder] == [], module


def test_nothing_outside_a_methods_folder_has_its_name_as_a_value():
    methods = PACKAGE / "drafters" / "methods"
    names = {path.parent.name for path in methods.glob("*/method.py")} | {"eagle1", "eagle3", "dflash", "dflash2"}
    for path in MODULES.values():
        if not path.is_relative_to(methods):
            nodes = ast.walk(ast.parse(path.read_text()))
            assert [node.value for node in nodes if isinstance(node, ast.Constant) and node.value in names] == [], path
