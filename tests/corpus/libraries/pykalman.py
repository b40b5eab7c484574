import numpy as np
from pykalman import KalmanFilter

from corpus.entries import entry, near, normal

noise, observations = near(0.1, 2.0), normal(None, 2)


def model(noise):
    return KalmanFilter(
        transition_matrices=[[1, 1], [0, 1]],
        observation_matrices=[[0.1, 0.5], [-0.3, 0.0]],
        transition_covariance=noise[0] * np.eye(2),
        observation_covariance=noise[1] * np.eye(2),
    )


@entry("KalmanFilter.filter", noise, observations, grad=True)
def _(noise, zs):
    return model(noise).filter(zs)


@entry("KalmanFilter.smooth", noise, observations)
def _(noise, zs):
    return model(noise).smooth(zs)


@entry("KalmanFilter.filter_update", noise, observations)
def _(noise, zs):
    f, mean, covariance = model(noise), np.zeros(2), np.eye(2)
    for z in zs:
        mean, covariance = f.filter_update(mean, covariance, z)
    return mean, covariance
