import empyrical

from corpus.entries import entry, returns


@entry("cum_returns", returns, grad=True)
def _(r):
    return empyrical.cum_returns(r, starting_value=100)


@entry("max_drawdown", returns)
def _(r):
    return empyrical.max_drawdown(r)


@entry("annual_return", returns)
def _(r):
    return empyrical.annual_return(r)


@entry("sharpe_ratio", returns, grad=True)
def _(r):
    return empyrical.sharpe_ratio(r)


@entry("sortino_ratio", returns)
def _(r):
    return empyrical.sortino_ratio(r)


@entry("omega_ratio", returns)
def _(r):
    return empyrical.omega_ratio(r)


@entry("alpha_beta", returns, returns)
def _(r, benchmark):
    return empyrical.alpha_beta(r, benchmark)


@entry("tail_ratio", returns)
def _(r):
    return empyrical.tail_ratio(r)
