"""Time a warm call that reads or changes values outside its function, in microseconds."""

import timeit

import numpy as np

import treadle as td

A, B, C, D, E = (np.ones(4) for _ in range(5))
P, Q, R, S, T = 1.0, 2.0, 3.0, 4.0, 5.0


class Model:
    def __init__(self):
        self.a, self.b, self.c, self.d, self.e = (np.ones(4) for _ in range(5))
        self.p, self.q, self.r, self.s, self.t = 1.0, 2.0, 3.0, 4.0, 5.0

    def attributes(self, x):
        arrays = self.a * self.p + self.b * self.q + self.c * self.r
        return x + arrays + self.d * self.s + self.e * self.t

    def assigns(self, x):
        self.p += 1.0
        return x + self.p


def nothing(x):
    return x + 1.0


def globals_(x):
    return x + A * P + B * Q + C * R + D * S + E * T


def main():
    x = np.ones(4)
    cases = {
        "nothing outside": nothing,
        "five global arrays and five numbers": globals_,
        "the same as attributes": Model().attributes,
        "one attribute assigned": Model().assigns,
    }
    timers = {
        name: timeit.Timer("f(x)", globals={"f": td.jit(f), "x": x}) for name, f in cases.items()
    }
    rounds = [[timer.timeit(200) / 200 for timer in timers.values()] for _ in range(200)]
    for name, best in zip(timers, np.min(rounds, axis=0)):
        print(f"{name:40} {best * 1e6:5.2f}")


if __name__ == "__main__":
    main()
