import numpy as np
from transforms3d import affines, axangles, euler, quaternions

from corpus.entries import entry, normal, rotations, uniform, unit


@entry("euler2mat", normal(None, 3), grad=True)
def _(angles):
    return np.array([euler.euler2mat(a, b, c, "sxyz") for a, b, c in angles])


@entry("mat2euler", rotations)
def _(matrices):
    return np.array([euler.mat2euler(R, "sxyz") for R in matrices])


@entry("euler2quat", normal(None, 3))
def _(angles):
    return np.array([euler.euler2quat(a, b, c) for a, b, c in angles])


@entry("quat2mat", unit(None, 4), grad=True)
def _(qs):
    return np.array([quaternions.quat2mat(q) for q in qs])


@entry("mat2quat", rotations)
def _(matrices):
    return np.array([quaternions.mat2quat(R) for R in matrices])


@entry("rotate_vector", unit(None, 4))
def _(qs):
    v = np.array([1.0, 0.0, 0.0])
    for q in qs:
        v = quaternions.rotate_vector(v, q)
    return v


@entry("axangle2mat", normal(None, 3), normal(None))
def _(axes, angles):
    return np.array([axangles.axangle2mat(axis, angle) for axis, angle in zip(axes, angles)])


@entry("compose, decompose44", normal(None, 3), rotations, uniform(1, 2, 3))
def _(shifts, matrices, zooms):
    return [affines.decompose44(affines.compose(T, R, zooms)) for T, R in zip(shifts, matrices)]
