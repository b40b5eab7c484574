"""More programs of the whole-array kinds in kinds.py, at other sizes and in other styles.

    python more_kinds.py [name ...] [--json FILE]

The peer of each is the same function under NumPy, Numba, JAX or SciPy, or an expert's version.
"""

import numpy as np
from kinds import Later, by_scipy_fft, main, normal, parallel, ready, rng, serial

prange = range  # See kinds.py.

# Inner products down a column.


def triangular_product(upper, b):
    b = b.copy()
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += np.dot(upper[i + 1 :, i], b[i + 1 :, j])
    return b


def triangular_product_by_rows(upper, b):
    b = b.copy()
    for i in range(len(b)):
        b[i] += upper[i + 1 :, i] @ b[i + 1 :]
    return b


def orthonormal(a):
    a, q = a.copy(), np.zeros_like(a)
    for k in range(a.shape[1]):
        q[:, k] = a[:, k] / np.sqrt(np.dot(a[:, k], a[:, k]))
        for j in range(k + 1, a.shape[1]):
            a[:, j] -= q[:, k] * np.dot(q[:, k], a[:, j])
    return q


def orthonormal_by_blocks(a):
    a, q = a.copy(), np.zeros_like(a)
    for k in range(a.shape[1]):
        q[:, k] = column = a[:, k] / np.sqrt(np.dot(a[:, k], a[:, k]))
        a[:, k + 1 :] -= np.outer(column, column @ a[:, k + 1 :])
    return q


def three_loops(a, b):
    c = np.empty((a.shape[0], b.shape[1]))
    for i in prange(a.shape[0]):
        for j in range(b.shape[1]):
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total
    return c


# Stencils of stencils.


def biharmonic(u, weight):
    def laplacian(v):
        return v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * v[1:-1, 1:-1]

    return u[2:-2, 2:-2] - weight[2:-2, 2:-2] * laplacian(laplacian(u))


def corners(image):
    def box(v):
        v = v[:-2] + v[1:-1] + v[2:]
        return v[:, :-2] + v[:, 1:-1] + v[:, 2:]

    dx, dy = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    xx, yy, xy = box(dx * dx), box(dy * dy), box(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def relax(u):
    u = u.copy()
    for _ in range(40):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def relax_by_element(u):
    u, v = u.copy(), u.copy()
    for _ in range(40):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                v[i, j] = 0.25 * (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1])
        u, v = v, u
    return u


def waves(e):
    e, h = e.copy(), np.zeros(len(e) - 1)
    for t in range(50):
        h += 0.5 * (e[1:] - e[:-1])
        e[1:-1] += 0.5 * (h[1:] - h[:-1])
        e[0] = np.sin(0.1 * t)
        e[-1] = e[-2]
    return e


def waves_by_element(e):
    e, h = e.copy(), np.zeros(len(e) - 1)
    for t in range(50):
        for i in prange(len(h)):
            h[i] += 0.5 * (e[i + 1] - e[i])
        for i in prange(1, len(h)):
            e[i] += 0.5 * (h[i] - h[i - 1])
        e[0] = np.sin(0.1 * t)
        e[-1] = e[-2]
    return e


# Steps under a mask.


def escape_times(c):
    z, times = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for n in range(200):
        inside = np.abs(z) < 2
        times[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return times


def escape_times_by_element(c):
    times = np.zeros(c.shape, np.int64)
    for i in prange(c.shape[0]):
        for j in range(c.shape[1]):
            z = 0j
            for n in range(200):
                if not z.real * z.real + z.imag * z.imag < 4:
                    break
                times[i, j], z = n, z * z + c[i, j]
    return times


def hailstones(n):
    n, steps = n.copy(), np.zeros_like(n)
    going = n > 1
    while going.any():
        odd = going & (n % 2 == 1)
        n[going & ~odd] //= 2
        n[odd] = 3 * n[odd] + 1
        steps[going] += 1
        going = n > 1
    return steps


def hailstones_by_element(n):
    steps = np.zeros_like(n)
    for k in prange(len(n)):
        m, count = n[k], 0
        while m > 1:
            m, count = 3 * m + 1 if m % 2 else m // 2, count + 1
        steps[k] = count
    return steps


def anomalies(mean, eccentricity):
    angle = mean.copy()
    for _ in range(50):
        miss = angle - eccentricity * np.sin(angle) - mean
        far = np.abs(miss) > 1e-12
        if not far.any():
            break
        angle[far] -= miss[far] / (1 - eccentricity[far] * np.cos(angle[far]))
    return angle


def anomalies_by_element(mean, eccentricity):
    angle = mean.copy()
    for k in prange(len(mean)):
        for _ in range(50):
            miss = angle[k] - eccentricity[k] * np.sin(angle[k]) - mean[k]
            if not abs(miss) > 1e-12:
                break
            angle[k] -= miss / (1 - eccentricity[k] * np.cos(angle[k]))
    return angle


def clipped_mean(x):
    kept = np.abs(x) < 2
    return x[kept].mean() + (x[kept] ** 2).sum()


def plane():
    return (np.linspace(-2, 1, 600) + 1j * np.linspace(-1.2, 1.2, 400)[:, None],)


def under_numpy(f, make):
    return f, f, make


def convolved(fft):
    return lambda x, y: fft.irfft(fft.rfft(x) * fft.rfft(y))


KINDS = {
    "triangular": (
        triangular_product,
        triangular_product_by_rows,
        lambda: (normal((150, 150)), normal((150, 1100))),
    ),
    "orthonormal": (orthonormal, orthonormal_by_blocks, lambda: (normal((240, 180)),)),
    "three_loops": (
        three_loops,
        parallel(three_loops),
        lambda: (normal((200, 250)), normal((250, 300))),
    ),
    "biharmonic": (biharmonic, ready(biharmonic), lambda: tuple(normal((2, 2000, 1500)))),
    "corners": (corners, ready(corners), lambda: (normal((1080, 1920)),)),
    "relax": (relax, parallel(relax_by_element), lambda: (normal((1500, 1500)),)),
    "waves": (waves, parallel(waves_by_element), lambda: (normal(3_000_000),)),
    "escape_times": (escape_times, parallel(escape_times_by_element), plane),
    "hailstones": (hailstones, parallel(hailstones_by_element), lambda: (np.arange(1, 50_000),)),
    "anomalies": (
        anomalies,
        parallel(anomalies_by_element),
        lambda: (rng.uniform(0, 6, 200_000), rng.uniform(0, 0.8, 200_000)),
    ),
    "clipped_mean": (clipped_mean, serial(clipped_mean), lambda: (normal(500_000),)),
    "sort_rows": under_numpy(lambda x: np.sort(x), lambda: (normal((4000, 300), np.float32),)),
    "sort_repeats": under_numpy(lambda x: np.sort(x), lambda: (rng.integers(999, size=300_000),)),
    "argsort": under_numpy(lambda x: np.argsort(x), lambda: (normal(200_000),)),
    "medians": under_numpy(lambda x: np.median(x, axis=0), lambda: (normal((25, 40_000)),)),
    "percentiles": under_numpy(lambda x: np.percentile(x, [5, 50, 95]), lambda: (normal(10**6),)),
    "nearest": under_numpy(
        lambda x: np.sort(np.argpartition(x, 10)[:, :10]), lambda: (normal((200, 5000)),)
    ),
    "fft2": (
        lambda z: np.fft.fft2(z),
        Later(by_scipy_fft, "fft2"),
        lambda: (normal((480, 640)) + 1j * normal((480, 640)),),
    ),
    "irfft": (
        lambda z: np.fft.irfft(z),
        Later(by_scipy_fft, "irfft"),
        lambda: (normal((500, 501)) + 1j * normal((500, 501)),),
    ),
    "convolve": under_numpy(convolved(np.fft), lambda: tuple(normal((2, 2**17)))),
}

if __name__ == "__main__":
    main(KINDS, __doc__)
