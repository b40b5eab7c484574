"""Programs that draw: order, errors, other users of the generator, threads and transformations."""

import concurrent.futures
import copy
import math
import random

import numpy as np
import pytest
import scipy.stats
from tracing.outside.twins import X, attempt, twins

import treadle as td


@twins(compiles=1)
def test_a_metropolis_sampler(jit):
    @jit
    def sample(rng, steps):
        x, chain = 0.0, np.empty(steps)
        for k in range(steps):
            proposal = x + rng.normal(0, 1.5)
            if rng.random() < math.exp((x * x - proposal * proposal) / 2):
                x = proposal
            chain[k] = x
        return chain

    first, second = np.random.default_rng(0), np.random.Generator(np.random.Philox(1))
    return sample(first, 500), sample(second, 90), sample(first, 7), first.random(), second.random()


@twins
def test_a_particle_filter_with_the_global_functions(jit):
    @jit
    def track(ys, count):
        particles, means = np.random.randn(count), []
        for y in ys:
            particles = 0.9 * particles + np.random.normal(0, 0.5, count)
            weights = np.exp(-((y - particles) ** 2) / 2)
            particles = np.random.choice(particles, count, p=weights / weights.sum())
            means.append(particles.mean())
        return np.array(means)

    np.random.seed(0)
    return track(np.sin(np.arange(30.0)), 101), np.random.randn(), track(X, 5)


@twins
def test_gillespie_with_the_random_module(jit):
    @jit
    def epidemic(healthy, ill):
        t, times = 0.0, []
        while ill:
            catching, healing = 0.01 * healthy * ill, 0.2 * ill
            t += random.expovariate(catching + healing)
            if random.random() * (catching + healing) < catching:
                healthy, ill = healthy - 1, ill + 1
            else:
                ill -= 1
            times.append(t)
        return times

    random.seed(1)
    return epidemic(60, 5), random.random()


@twins
def test_draws_are_not_dropped_merged_or_hoisted(jit):
    rng = np.random.default_rng(0)

    @jit
    def f(out, other):
        for i in range(len(out)):
            rng.random(2)
            out[i] = rng.random() - other.random() + rng.normal(size=4).sum()

    outs = [np.zeros(n) for n in (50_000, 0, 3)]
    return f(outs[0], rng), f(outs[1], rng), f(outs[2], np.random.default_rng(1)), outs


@twins
def test_an_error_leaves_the_generator_and_the_state_as_python_does(jit):
    class Walker:
        def __init__(self):
            self.rng, self.own = np.random.default_rng(0), random.Random(1)
            self.place, self.visits = 0, np.zeros(4)

        @jit
        def walk(self, xs, steps):
            bonus = xs[steps % 7] + self.rng.random()
            for _ in range(steps):
                self.place += self.own.choice([-1, 1])
                self.visits[self.place] += bonus + self.rng.random()

    w = Walker()
    return [
        (attempt(w.walk, X, n), w.place, w.visits.copy(), w.rng.random(), w.own.random())
        for n in (2, 5, 700, 1)
    ]


@twins
def test_a_wrong_shape_comes_after_the_draws(jit):
    rng = np.random.default_rng(0)
    f = jit(lambda x: np.array([rng.random() for _ in x]) @ np.ones(4))
    with pytest.raises(ValueError, match="4"):
        f(X)
    return rng.random()


@twins
def test_a_failing_draw_can_be_caught(jit):
    @jit
    def f(rng, scales):
        total = 0.0
        for scale in scales:
            try:
                total += rng.normal(0, scale)
            except ValueError:
                total += rng.random()
        return total

    return f(np.random.RandomState(0), X * [1, -1, 1])


@twins
def test_python_may_use_the_generator_between_draws(jit):
    @jit
    def f(seeds):
        found = []
        for seed in seeds:
            found.append(random.gauss(0, 1) + np.random.randn())
            random.seed(int(seed))
            np.random.seed(seed)
            found.append(random.gauss(0, 1) + np.random.randn())
        return found

    random.seed(0), np.random.seed(0)
    return f(np.arange(6)), random.gauss(0, 1), np.random.randn()


@twins
def test_a_generator_that_the_function_makes(jit):
    @jit
    def f(seed, n):
        rng = np.random.default_rng(seed)
        return sum(rng.random() for _ in range(n))

    return f(0, 10), f(0, 10), f(1, 20)


@twins
def test_python_may_need_a_draw_or_the_state_after_it(jit):
    rng, layers = np.random.default_rng(0), [np.sin, np.cos, np.tanh]

    @jit
    def f(x):
        name = "abc"[: rng.integers(1, 3)].upper()
        x = layers[random.randrange(3)](x) + rng.normal()
        state = rng.bit_generator.state["state"]["inc"] % 5
        return name, x + scipy.stats.t.rvs(3, random_state=rng), state, rng.random()

    random.seed(0)
    return [f(X) for _ in range(4)]


@pytest.mark.parametrize(
    "afterwards",
    [
        lambda rng: rng.get_state()[2],
        lambda rng: copy.deepcopy(rng).random(),
        lambda rng: np.random.ranf(),
    ],
)
def test_a_call_that_would_come_out_of_turn_is_refused(afterwards):
    rng = np.random.mtrand._rand
    with pytest.raises(td.TraceError, match="random generator that the compiled code has drawn"):
        td.jit(lambda x: ([rng.random() for _ in x], afterwards(rng)))(X)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_threads_never_get_the_same_draw(make):
    rng, plain = make(0), make(0)
    f = td.jit(lambda n: np.array([rng.random() for _ in range(n)]))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = np.concatenate(list(pool.map(f, [2000] * 16)))
    assert sorted(got) == sorted(plain.random() for _ in got)


def _payoff(theta, rng, steps):
    price, total = np.ones(4), 0.0
    for _ in range(steps):
        price = price * rng.lognormal(theta[0], theta[1], 4) + rng.normal(theta[0], theta[1])
        if rng.random() < 0.5:
            total += rng.gamma(2, theta[1]) * rng.uniform(theta[0], 2) + rng.exponential(theta[1])
    return price.mean() + total


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("derivative", [td.grad, td.jacfwd])
def test_a_gradient_passes_through_a_location_and_a_scale(make, derivative):
    theta, rng, plain = np.array([0.1, 0.3]), make(0), make(0)
    ends = [[_payoff(theta + s * h, make(0), 9) for s in (1e-6, -1e-6)] for h in np.eye(2)]
    want = [(up - down) / 2e-6 for up, down in ends]
    np.testing.assert_allclose(derivative(_payoff)(theta, rng, 9), want, rtol=1e-6)
    _payoff(theta, plain, 9)
    assert rng.random() == plain.random()


def test_a_checkpoint_does_not_draw_again():
    def loss(scale, rng):
        step = lambda x, _: (x * rng.normal(1, scale), None)  # noqa: E731
        return td.scan(step, 1.0, length=30, checkpoint=True)[0]

    z = np.random.default_rng(0).standard_normal(31)
    want = np.prod(1 + 0.1 * z[:30]) * np.sum(z[:30] / (1 + 0.1 * z[:30]))
    np.testing.assert_allclose(td.grad(loss)(0.1, rng := np.random.default_rng(0)), want)
    assert rng.standard_normal() == z[30]


def test_a_gradient_through_a_shape_is_refused():
    with pytest.raises(td.UnsupportedError, match="not through its shape"):
        td.grad(lambda a, rng: rng.gamma(a))(2.0, np.random.default_rng(0))


def test_each_row_of_a_vmap_has_its_own_draws():
    def row(x, rng):
        return x + rng.random() + rng.normal(x, 1, 2).sum()

    plain = np.random.default_rng(0)
    got = td.vmap(row, (0, None))(X, np.random.default_rng(0))
    np.testing.assert_allclose(got, [row(x, plain) for x in X])


@pytest.mark.parametrize("write", [td.save, td.export])
@pytest.mark.parametrize(
    "f", [lambda x: x + np.random.rand(), lambda x: np.array([np.random.rand() for _ in x])]
)
def test_a_file_cannot_hold_a_generator(write, f, tmp_path):
    with pytest.raises(td.TreadleError, match=r"random\.rand"):
        write(tmp_path / "f", td.jit(f), X)
