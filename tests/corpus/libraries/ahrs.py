import numpy as np
from ahrs import filters
from ahrs.common import orientation

from corpus.entries import entry, normal, unit

gyroscope, field = normal(None, 3, scale=0.1), normal(None, 3, mean=20.0)


def gravity(rng, n):
    return rng.normal([0.5, 0.2, 9.8], 0.1, (n, 3))


def follow(update, *sensors):
    Q = np.tile([1.0, 0.0, 0.0, 0.0], (len(sensors[0]), 1))
    for t in range(1, len(Q)):
        Q[t] = update(Q[t - 1], *(sensor[t] for sensor in sensors))
    return Q


@entry("Madgwick.updateIMU", gyroscope, gravity)
def _(gyr, acc):
    return follow(filters.Madgwick().updateIMU, gyr, acc)


@entry("Mahony.updateIMU", gyroscope, gravity)
def _(gyr, acc):
    return follow(filters.Mahony().updateIMU, gyr, acc)


@entry("Tilt", gravity, field)
def _(acc, mag):
    return filters.Tilt(acc, mag).Q


@entry("orientation.q2R", unit(None, 4), grad=True)
def _(q):
    return orientation.q2R(q)


@entry("orientation.q_prod", unit(None, 4))
def _(qs):
    q = np.array([1.0, 0.0, 0.0, 0.0])
    for step in qs:
        q = orientation.q_prod(q, step)
    return q


@entry("orientation.acc2q", gravity)
def _(acc):
    return np.array([orientation.acc2q(a) for a in acc])
