import numpy as np
import simdkalman
from simdkalman import primitives

from corpus.entries import entry, near, normal

noise, batch = near(0.1, 2.0), normal(5, None)
A, H = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])


def model(noise):
    return simdkalman.KalmanFilter(
        state_transition=A,
        process_noise=np.diag([noise[0], 0.01]),
        observation_model=H,
        observation_noise=noise[1],
    )


@entry("KalmanFilter.smooth", noise, batch, grad=True)
def _(noise, data):
    smoothed = model(noise).smooth(data)
    return smoothed.states.mean, smoothed.observations.cov


@entry("KalmanFilter.predict", noise, batch)
def _(noise, data):
    return model(noise).predict(data, 15).observations.mean


@entry("primitives.predict, update", noise, normal(None, 1, 1), grad=True)
def _(noise, ys):
    mean, cov = np.zeros((2, 1)), np.eye(2)
    for y in ys:
        mean, cov = primitives.predict(mean, cov, A, noise[0] * np.eye(2))
        mean, cov = primitives.update(mean, cov, H, noise[1] * np.eye(1), y)
    return mean, cov
