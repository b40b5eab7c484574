import numpy as np
import pymap3d as pm
from pymap3d import lox, vincenty

from corpus.entries import entry, normal, uniform

latitude, longitude = uniform(-70, 70, None), uniform(-170, 170, None)
height, far = uniform(0, 9000, None), normal(None, mean=3.7e6, scale=1e4)


@entry("geodetic2ecef", latitude, longitude, height, grad=True)
def _(lat, lon, alt):
    return pm.geodetic2ecef(lat, lon, alt)


@entry("ecef2geodetic", far, far, far, tolerance=1e-6)
def _(x, y, z):
    return pm.ecef2geodetic(x, y, z)


@entry("geodetic2enu", latitude, longitude, height)
def _(lat, lon, alt):
    return pm.geodetic2enu(lat, lon, alt, 42.0, -82.0, 200.0)


@entry("aer2enu", uniform(0, 360, None), uniform(0, 90, None), height, grad=True)
def _(azimuth, elevation, distance):
    return pm.aer2enu(azimuth, elevation, distance)


@entry("geodetic2aer", latitude, longitude, height)
def _(lat, lon, alt):
    return pm.geodetic2aer(lat, lon, alt, 42.0, -82.0, 200.0)


@entry("vincenty.vdist", latitude, uniform(-100, 0, None))
def _(lats, lons):
    return np.array([vincenty.vdist(42.0, -82.0, lat, lon) for lat, lon in zip(lats, lons)])


@entry("lox.meridian_arc", latitude, latitude)
def _(a, b):
    return lox.meridian_arc(a, b)
