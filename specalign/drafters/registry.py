"""Finds the methods in `methods/` by folder name.

A method's folder needs two files: `settings.py` with a dataclass `Settings`, and `method.py` with one `Method`.
The settings are imported alone to build the config, so they must not import torch.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from specalign.drafters.settings import MethodSettings
from specalign.utils.errors import require, require_choice

if TYPE_CHECKING:
    from specalign.drafters.method import Method

_PACKAGE = "specalign.drafters.methods"


def method_names() -> list[str]:
    """Lists the packages in `methods/`, without importing them."""
    folder = Path(__file__).with_name("methods")
    return sorted(module.name for module in pkgutil.iter_modules([str(folder)]) if module.ispkg)


def settings_class(name: str) -> type[MethodSettings]:
    """Imports the method's `Settings` dataclass, and none of its other code."""
    return importlib.import_module(f"{_PACKAGE}.{name}.settings").Settings


def get_method(name: str) -> "Method":
    """Imports the method's folder, and returns an instance of the `Method` subclass that it defines."""
    from specalign.drafters.method import Method  # imports torch

    require_choice("method", name, method_names())
    module = importlib.import_module(f"{_PACKAGE}.{name}.method")

    classes = [
        member
        for _, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Method) and member.__module__ == module.__name__
    ]
    require(len(classes) == 1, f"{module.__file__} must define one subclass of Method, and has {len(classes)}.")
    return classes[0](name)
