"""The tables, a module for each, in the order in which they are run."""

from . import cold, commands, drop_in, formats, growth, interfaces, loaders, shapes, stores, warm

GROUPS = [
    module.GROUP
    for module in (warm, loaders, cold, stores, formats, interfaces, shapes, drop_in, commands, growth)
]
