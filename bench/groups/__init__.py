"""The tables, a module for each, in the order in which they are run."""

from . import (
    cold,
    commands,
    containers,
    drop_in,
    formats,
    growth,
    interfaces,
    loaders,
    shapes,
    slow,
    stores,
    transforms,
    warm,
)

GROUPS = [
    module.GROUP
    for module in (
        warm,
        slow,
        transforms,
        containers,
        loaders,
        cold,
        stores,
        formats,
        interfaces,
        shapes,
        drop_in,
        commands,
        growth,
    )
]
