"""Linear algebra and FFTs against SciPy and NumPy. Prints the best time of each, in turns."""

import time

import numpy as np
import scipy.fft
import scipy.linalg

import treadle as td

RNG = np.random.default_rng(0)


def definite(*shape):
    a = RNG.standard_normal(shape)
    return a @ a.mT + shape[-1] * np.eye(shape[-1])


def cases():
    """Each is a name, our function, the peer's, and the arguments."""
    a, spd = RNG.standard_normal((512, 512)), definite(512, 512)
    small, signal = definite(100_000, 3, 3), RNG.standard_normal((64, 4096)) + 0j
    yield "solve 512, one column", np.linalg.solve, scipy.linalg.solve, (a, a[0] + 1)
    yield "solve 512, 512 columns", np.linalg.solve, scipy.linalg.solve, (a, spd)
    yield "cholesky 512", np.linalg.cholesky, lambda x: scipy.linalg.cholesky(x, True), (spd,)
    yield "eigh 512", np.linalg.eigh, lambda x: scipy.linalg.eigh(x, driver="evd"), (spd,)
    yield "solve 100,000 of 3x3", np.linalg.solve, np.linalg.solve, (small, small[..., :1] + 1)
    yield "cholesky 100,000 of 3x3", np.linalg.cholesky, np.linalg.cholesky, (small,)
    yield "det 100,000 of 3x3", np.linalg.det, np.linalg.det, (small,)
    yield "fft 64 of 4096", np.fft.fft, scipy.fft.fft, (signal,)
    yield "fft 64 of 4093", np.fft.fft, scipy.fft.fft, (signal[:, :4093].copy(),)
    yield "rfft 64 of 400", np.fft.rfft, scipy.fft.rfft, (signal.real[:, :400].copy(),)


def best_times(functions, arguments, rounds=5, calls=4):
    best = [np.inf] * len(functions)
    for _ in range(rounds):
        for k, function in enumerate(functions):
            for _ in range(calls):
                start = time.perf_counter()
                function(*arguments)
                best[k] = min(best[k], time.perf_counter() - start)
    return best


def main():
    print(f"{'':26}{'treadle ms':>12}{'peer ms':>10}{'ratio':>8}")
    for name, function, peer, arguments in cases():
        compiled = td.jit(function)
        results = compiled(*arguments), peer(*arguments)
        got, want = (x[0] if isinstance(x, tuple) else x for x in results)
        np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-9 * abs(want).max())
        ours, theirs = best_times([compiled, peer], arguments)
        print(f"{name:26}{1e3 * ours:12.3f}{1e3 * theirs:10.3f}{ours / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
