import numpy as np
from spatialmath import base

from corpus.entries import entry, normal, rotations, uniform, unit


@entry("rpy2r", normal(None, 3), grad=True)
def _(angles):
    return np.array([base.rpy2r(row) for row in angles])


@entry("tr2rpy", rotations)
def _(matrices):
    return np.array([base.tr2rpy(R) for R in matrices])


@entry("trotx, transl", normal(None), grad=True)
def _(joints):
    T = np.eye(4)
    for angle in joints:
        T = T @ base.trotx(angle) @ base.transl(0.0, 1.0, 0.0)
    return T


@entry("trexp", normal(None, 3))
def _(twists):
    return np.array([base.trexp(w) for w in twists])


@entry("qqmul", unit(None, 4))
def _(qs):
    q = base.qeye()
    for step in qs:
        q = base.qqmul(q, step)
    return q


@entry("qslerp", unit(4), unit(4), uniform(0, 1, None))
def _(a, b, steps):
    return np.array([base.qslerp(a, b, s) for s in steps])
