"""The rewrite rules, by subject."""

from treadle.optimize.rules import chains, idioms, layout, products, scaling, slices

BUILT_IN = tuple(
    rule for module in (layout, slices, chains, products, scaling, idioms) for rule in module.RULES
)
