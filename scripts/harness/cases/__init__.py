"""The benchmark cases: the `CASES` of each module here."""

import pkgutil
from importlib import import_module

from harness.case import Case

CASES: dict[str, Case] = {
    name: case
    for module in pkgutil.iter_modules(__path__)
    for name, case in import_module(f"{__name__}.{module.name}").CASES.items()
}
