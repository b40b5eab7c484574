"""`raise` and `assert` at run time, and what is refused while tracing."""

import traceback

import numpy as np
import pytest

import treadle as td

X = np.array([0.5, -1.5, 2.5, -0.25])


class Diverged(ArithmeticError):
    def __init__(self, step, size):
        super().__init__(f"step {step} reached {size}")
        self.step = step


def validated(x, case):
    for i, value in enumerate(x):
        if case == 0:
            assert value > 0, f"x[{i}] of {x.shape} is {value:.3f} {{!}}"
        elif case == 1 and value < 0:
            message = "bad value %r at %d" % (float(value), i)  # noqa: UP031
            raise ValueError(message)
        elif case == 2 and value > 1:
            raise Diverged(i, value)
        elif case == 3:
            raise Diverged(0, "nothing")
        elif case == 4:
            raise NotImplementedError
    if case == 5:
        raise KeyError("five")
    return x.sum()


def test_exceptions_keep_their_type_and_message():
    compiled = td.jit(validated)
    for case in range(6):
        with pytest.raises(Exception) as want:
            validated(X, case)
        with pytest.raises(want.type) as got:
            compiled(X, case)
        assert str(got.value) == str(want.value).split("\n")[0]
        assert getattr(got.value, "step", None) == getattr(want.value, "step", None)
        assert "test_failing.py" in got.value.__notes__[0]
    assert compiled(X, 9) == X.sum()
    assert compiled.compile_count == 1


def test_a_function_that_always_raises():
    def f(x):
        if x[0] > 0:
            raise ValueError("positive")
        raise TypeError(f"not positive: {x[0]}")

    with pytest.raises(ValueError, match="positive"):
        td.jit(f)(X)
    with pytest.raises(TypeError, match=r"not positive: -0\.5"):
        td.jit(f)(-X)


def test_a_branch_of_td_cond_may_raise():
    def refuse(x):
        raise ValueError(f"{x[0]} is too large")

    compiled = td.jit(lambda x: td.cond(x[0] > 0, refuse, lambda x: x * 2, x))
    np.testing.assert_array_equal(compiled(-X), -2 * X)
    with pytest.raises(ValueError, match=r"0\.5 is too large"):
        compiled(X)


def test_a_saved_function_keeps_its_assertions(tmp_path):
    def f(x):
        assert x[0] > 0, f"starts at {x[0]:.1f}"
        return x

    td.save(tmp_path / "f.safetensors", td.jit(f), X)
    with pytest.raises(AssertionError, match=r"starts at -0\.5"):
        td.load(tmp_path / "f.safetensors")(-X)


def test_a_traceback_shows_the_lines_as_written():
    def helper(x):
        for value in x:
            if value > 0:
                x = x @ np.ones((3, 3))
        return x

    def f(x):
        while x[0] > 0:
            x = helper(x)

    with pytest.raises(td.ShapeError) as caught:
        td.jit(f)(X)
    frames = traceback.extract_tb(caught.value.__traceback__)
    mine = [(frame.name, frame.line) for frame in frames if frame.filename == __file__]
    assert mine[1:] == [("f", "x = helper(x)"), ("helper", "x = x @ np.ones((3, 3))")]


def makes_generators(x):
    return [value + np.random.default_rng().normal() for value in x]


def advances(x):
    supply = (k for k in range(9))
    return [value * next(supply) for value in x]


def recurses(x):
    return x if x[0] < 0.1 else halves(x)


def halves(x):
    return recurses(x / 2)


def grows_while_iterating(x):
    queue = [value for value in x if value > 0]
    for value in queue:
        if value > 1:
            queue.append(value / 2)


def keeps_a_function(x):
    for value in x:
        scale = lambda y, by=value: y * by  # noqa: E731
    return scale(x)


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (makes_generators, "before the loop", "default_rng"),
        (advances, "iterator", "next"),
        (recurses, "recursion.*directly", "halves"),
        (grows_while_iterating, "`while`", "for value in queue"),
        (keeps_a_function, "`scale`", "return scale"),
    ],
)
def test_a_refusal_names_the_construct_the_line_and_a_way_out(function, reason, line):
    with pytest.raises(td.TraceError, match=reason) as caught:
        td.jit(function)(X)
    assert line in str(caught.value).split("test_failing.py:")[1]


def test_an_error_of_the_run_comes_before_a_later_mistake():
    @td.jit
    def guarded(x, part):
        if x[0] > 0:
            raise ValueError("positive")
        return part.size

    with pytest.raises(ValueError, match="positive"):
        guarded(X, None)
    with pytest.raises(AttributeError, match="size"):
        guarded(-X, None)
    with pytest.raises(IndexError):
        td.jit(lambda x, k, part: x[k] + part.size)(X, 9, None)


def test_each_arm_makes_its_changes_before_its_own_mistake():
    state = {"seen": 0}

    @td.jit
    def hopeless(x, part):
        if x[0] > 0:
            state["seen"] = 1
            return part.size
        return part.shape

    with pytest.raises(AttributeError, match="shape"):
        hopeless(-X, None)
    assert state["seen"] == 0
    with pytest.raises(AttributeError, match="size"):
        hopeless(X, None)
    assert state["seen"] == 1


def test_a_draw_before_a_mistake_is_made_once():
    def outcomes(jit):
        rng, cells = np.random.default_rng(0), np.zeros(3)

        @jit
        def wrong(x, k):
            if x[0] > 0:
                cells[0] += x[k]
            if rng.random() < 0.5:
                cells[1] += 1
            return -None

        for k in (1, 0, 7, 2):
            with pytest.raises(IndexError if k == 7 else TypeError):
                wrong(X, k)
            yield cells.tolist(), rng.bit_generator.state

    assert list(outcomes(td.jit)) == list(outcomes(lambda f: f))


def test_one_array_under_two_names_gets_both_writes_before_an_error():
    table, log = {"w": np.zeros(2)}, []

    @td.jit
    def bump(a, n):
        for _ in range(n):
            a[0] += 1
            table["w"][0] += 10
            log.pop()

    for a, wanted in ((np.zeros(2), 1), (table["w"], 21)):
        with pytest.raises(IndexError):
            bump(a, 2)
        assert a[0] == wanted


def test_a_comparison_with_none_on_a_path_not_taken_leaves_the_loop_a_loop():
    def solve(x, limit, tolerance=None):
        for _ in range(100):
            if x > limit and abs(x) < tolerance:
                break
            x = x / 2 + 1
        return x

    compiled = td.jit(solve, backend="reference")
    assert compiled(1.0, 9.0) == solve(1.0, 9.0)
    assert len(list(compiled._program_for(1.0, 9.0)[0].traced.graph.walk())) < 50
    with pytest.raises(TypeError, match="'float' and 'NoneType'"):
        compiled(1.0, 1.7)


def test_text_that_the_arguments_decide_can_be_taken_apart():
    def digits(n):
        text = str(n)
        return text[-1], len(text), "2" in text

    compiled = td.jit(digits, backend="reference")
    assert [compiled(n) for n in (123, 45)] == [digits(123), digits(45)]


def test_a_message_that_is_put_together_in_branches():
    def f(x):
        message = f"{x[0]:.2f} is wrong" if x[0] > 0 else f"{x[0]:.1f} is {3:02d}"
        if x[1] > 0:
            message += ", and so is the next"
        raise ValueError(message)

    compiled = td.jit(f)
    for x in np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]):
        with pytest.raises(ValueError) as want:
            f(x)
        with pytest.raises(ValueError) as got:
            compiled(x)
        assert got.value.args == want.value.args


@pytest.mark.parametrize(
    "text",
    [
        lambda x, word: f"{word}",
        lambda x, word: f"{word}{x[0]}",
        lambda x, word: word + f"{word!s}",
        lambda x, word: f"{word!r}",
        lambda x, word: str(word),
        lambda x, word: " and ".join([f"{v}" for v in x if v < 0]),
        lambda x, word: "".join([word for _ in x]),
        lambda x, word: ",".join([word for v in x if v > 1]),
    ],
)
def test_text_that_may_be_empty(same, text):
    def f(x):
        return 1 if text(x, "" if x[0] > 0 else "negative") else 2

    same(f, *np.array([[1.0, 2], [-1, 2], [2, 2], [1, -1], [-1, -1]]), backend="reference")
