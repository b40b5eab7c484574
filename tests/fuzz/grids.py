"""Random stencils, masked loops and loops over columns, which have passes of their own.

`python -m fuzz.grids FIRST COUNT` compares them with NumPy. Tiles are made tiny, so that small
grids have many.
"""

import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from support import agrees

from treadle.backends.cpu import pipeline
from treadle.passes.stencils import Room


def stencil(rng):
    shape = rng.choice([(1500,), (333, 290), (400, 9), (170, 160, 3)])
    shifted = rng.randint(1, min(len(shape), 2))

    def shift(name, by):
        starts = [rng.randint(0, n) for n in by]
        return f"{name}[{', '.join(f'{a}:{a - n or None}' for a, n in zip(starts, by))}]"

    def blend(names, by):
        return " + ".join(f"{rng.choice([0.3, -0.2])} * {shift(x, by)}" for x in names)

    def reach():
        return [rng.choice([0, 1, 2, 2]) for _ in range(shifted)]

    lines = []
    for _ in range(rng.randint(1, 3)):
        first, second, target = reach(), reach(), rng.choice("uv")
        both, ends = [a + b for a, b in zip(first, second)], ":, " * rng.randrange(shifted)
        lines += [f"w = {blend(rng.choices('uvg', k=3), first)}"]
        if rng.random() < 0.2:
            lines += [
                "z = np.zeros_like(u)",
                f"{shift('z', first)} = w",
                f"w = {shift('z', first)}",
            ]
        lines += [f"{shift(target, both)} {rng.choice(['=', '-='])} {blend('ww', second)}"]
        ending = ["[@0] = t", "[@-1] = $[@-2]", "[@:2] *= 0.5", "[@0] = g[@1] + $[@2]"]
        ending += [
            "[@0] = $[@-1]",
            " += 0.01 * t * g",
            "[@7] = 1",
            "[@0] = np.arange(40)[t]",
            "",
            "",
            "",
        ]
        if text := rng.choice(ending):
            lines += [target + text.replace("@", ends).replace("$", target)]
    if rng.random() < 0.5:
        lines = [f"for t in range({rng.choice([5, 9, 37])}):", *("    " + x for x in lines)]
    return ["t = 2", *lines, "return u * 1, v[1:]" + ", w" * (rng.random() < 0.2)], shape


def chain(rng):
    """Stencils of stencils with no writes, which run a line at a time."""
    shape = rng.choice([(333, 29), (150, 13, 11), (97, 40)])
    lost, lines = dict.fromkeys("uvg", (0, 0)), []  # How much shorter each array is.
    for name in "abcde"[: rng.randint(2, 5)]:
        sources = [list(lost)[-1]] * 2 + rng.choices(list(lost), k=rng.randint(0, 2))
        lost[name] = [max(lost[x][k] for x in sources) + rng.randint(0, 2) for k in (0, 1)]
        terms = []
        for x in sources:
            spare = [a - b for a, b in zip(lost[name], lost[x])]
            ends = ((start := rng.randint(0, n), start - n or None) for n in spare)
            terms.append(f"{x}[{', '.join(f'{a}:{b}' for a, b in ends)}]")
        first = rng.choice(["{} - {} / 3", "np.maximum({}, {})", "np.where({} > 0, {}, g[0, 0])"])
        lines.append(f"{name} = " + " + ".join([first.format(*terms), *terms[2:]]))
    more = rng.choice(["", "", f", {name} * {name}", f", {name}[1:].sum(0)", ", b", ", a[::2]"])
    return [*lines, f"return {name}{more}"], shape


def masked(rng):
    shape = rng.choice([(203,), (19, 13), (70, 3)])
    tests = ["u > 0.1", "np.abs(u - v) > 0.3", "(u < g) & (v > -1)", "~(v > 1)"]
    tests += [f"{rng.choice('ug')}[:, 0] > 0"] * (len(shape) > 1)
    steps = ["u[m] = u[m] * 0.7 - 0.02", "v[m] += 0.2 * (u[m] - v[m])", "v[m] = t", "u[m] -= 0.1"]
    steps += ["u[m] = np.sqrt(np.abs(g[m] * u[m])) / 2", "v[~m] *= 0.9", "v[m] += u[m].sum() / 999"]
    steps += ["u[m] = u[m][::-1]", "v = v + 0.01", "u[m & (t < 4)] *= 0.5"]
    test, body = (
        f"m = {rng.choice(tests)}",
        rng.choices(steps, [4] * 5 + [1] * 5, k=rng.randint(1, 3)),
    )
    head, body = rng.choice(
        [
            (["for t in range(20):"], [test, *body]),
            (["for t in range(20):"], [test, "if not m.any():", "    break", *body]),
            (["for t in range(20):"], [test, "if m.any():", *("    " + x for x in body)]),
            (["m = g > -1", "for t in range(20):"], [test.replace("= ", "= m & ", 1), *body]),
            (["m = g > 0", "t = 0", "while m.any() and t < 15:"], [*body, test, "t += 1"]),
        ]
    )
    if "[:, 0]" in test:
        head = [x.replace("m = g", "m = g[:, 0]") for x in head]
    body = [f"m = m & ({x[8:]})" if x.startswith("m = m & ") else x for x in body]
    return [*head, *("    " + x for x in body), "return u * 1, v[v > 0].sum(), t"], shape


def columns(rng):
    steps = [
        "u[i, j] = v[i, j] - np.dot(g[i, :i], u[:i, j]) / 9",
        "u[:, j] -= g[:, i] * np.dot(g[:, i], u[:, j]) / 99",
        "v[i, j] += (u[i + 1 :, j] * g[i + 1 :, j]).sum() / 9",
        "u[:i, j] += 0.1 * v[i, j] * g[i, :i]",
        "v[i, j] = np.abs(u[:, j]).max() + j",
        "u[i, j] = v[:, j - 1].sum() / 9",
        "v[i, j] = u[:, i].sum() / 9",
        "v[j, i] = u[:, j] @ v[:, 0] / 99",
        "u[i, j] -= u[i, :i] @ u[:i, j] / 99",
        "u[:, j] = g @ v[:, j] / 9 + u[:, j] @ g / 9",
        "u[i, 0] += v[:, j].sum() / 99",
        "s = v[i, j]; for k in range(i): s -= g[i, k] * u[k, j] / 9; u[i, j] = s",
        "pass; for k in range(len(u)): v[i, j] += g[k, i] * u[k, j] / 9; pass",
        "pass; for k in range(1, i): u[k, j] = u[k - 1, j] / 2 + v[k, j]; pass",
    ]
    ranges = ["u.shape[1]", "i + 1, u.shape[1]", "i", "1, 17", "0, u.shape[1], 2"]
    body = "; ".join(rng.choices(steps, k=rng.randint(1, 2))).split("; ")
    lines = ["for i in range(len(u)):", f"    for j in range({rng.choice(ranges)}):"]
    return [*lines, *("        " + x for x in body), "return u * 1"], rng.choice(
        [(21, 21), (70, 70)]
    )


def check(seed, folder):
    rng = random.Random(seed)
    lines, shape = [stencil, masked, columns, chain][seed % 4](rng)
    text = "\n    ".join(["import numpy as np\ndef f(u, v, g):", *lines]) + "\n"
    (path := Path(folder, f"grid{seed}.py")).write_text(text)
    exec(compile(text, path, "exec"), names := {})
    arrays = np.random.default_rng(seed).standard_normal((3, *shape))
    room = Room(
        1 << 10,
        40_000 if len(shape) == 1 or shape[1] < 99 else 600_000,
        64,
        rng.choice([8000, 20_000]),
        3,
    )
    room = room._replace(tile=room.tile // 4) if len(shape) == 1 else room
    with mock.patch.object(pipeline, "stencil_room", lambda machine: room):
        try:
            return agrees(names["f"], *map(np.copy, arrays), tolerance=1e-9, dynamic=seed % 3 == 0)
        except Exception as error:
            raise AssertionError(f"seed {seed}, shape {shape}:\n{text}") from error


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict("os.environ", TREADLE_CACHE_DIR=folder, TREADLE_VERIFY="1"):
            for seed in range(first, first + count):
                check(seed, folder)
    print(f"{count} programs agree with NumPy")
