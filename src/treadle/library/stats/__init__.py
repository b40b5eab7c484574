"""The distributions of `scipy.stats`. They are registered once the user has imported it."""

from treadle.tracing.dispatch import FUNCTIONS


def _register() -> None:
    from treadle.library.stats import multivariate, univariate

    univariate.register()
    multivariate.register()


FUNCTIONS.when_imported("scipy.stats", _register)
