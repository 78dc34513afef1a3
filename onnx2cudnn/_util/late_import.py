"""Imports a module at its first use, safely from any thread."""

import importlib
import os
import threading
from types import ModuleType

# Python locks a submodule before its package. Two threads that enter one package by different
# modules can thus each hold what the other needs, and one of them is given a half-run module.
importing = threading.RLock()


def late_import(name: str) -> ModuleType:
    with importing:
        return importlib.import_module(name)


os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
