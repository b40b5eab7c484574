"""Traced Python ints, which are exact or raise `OverflowError`.

A result that may not fit in 64 bits is kept as an expression (`expressions.py`), and each use
computes what it needs of that (`evaluation.py`): a mask takes the low bits, a remainder or a
comparison takes several words (`words.py`), and an index takes one word and a check. Where the
operands' ranges show that nothing can overflow (`ranges.py`), none of this costs anything.
"""
