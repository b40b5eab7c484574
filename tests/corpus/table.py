"""The corpus's results, as the manual shows them."""

import importlib.metadata
import statistics
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "corpus.md"
MARK = "<!-- `make corpus ARGS=--table` writes all that follows. -->\n"


def _statuses(results, check):
    entries = (x for library in results.values() for x in library.values())
    return [x[check]["status"] for x in entries if check in x]


def summary(results):
    values, gradients = _statuses(results, "values"), _statuses(results, "gradient")
    return (
        f"{values.count('matches')} of {len(values)} entries compile and match, and "
        f"{gradients.count('matches')} of {len(gradients)} gradients match. "
        f"{(values + gradients).count('DIFFERS')} differ without an error."
    )


def falls_short(results):
    values = _statuses(results, "values")
    differs = "DIFFERS" in values + _statuses(results, "gradient")
    return differs or values.count("matches") < 0.9 * len(values)


def _speed_up(found):
    return found["python"] / found["native"]


def _row(name, checks):
    found, gradient = checks["values"], checks.get("gradient", {}).get("status", "")
    if found["status"] != "matches":
        return f"| `{name}` | {found['status']} | | | | {gradient} | |"
    times = f"{found['first_call']:.1f} | {found['python'] * 1e6:,.0f} | {_speed_up(found):,.1f}"
    return f"| `{name}` | matches | {times} | {gradient} | {', '.join(found['left'])} |"


def write(results):
    checked = [x["values"] for library in results.values() for x in library.values()]
    ratios = [_speed_up(x) for x in checked if x["status"] == "matches"]
    speed = (
        f"The median speed-up is {statistics.median(ratios):.1f}, and "
        f"{sum(ratio < 1 for ratio in ratios)} entries are slower than plain Python."
    )
    lines = ["", summary(results), speed]
    for library, entries in sorted(results.items()):
        name = library.replace("_", "-")
        lines += ["", f"### {name} {importlib.metadata.version(name)}", ""]
        lines += [
            "| Entry | Result | Compile, s | Python, µs | Speed-up | Gradient | Left to Python |"
        ]
        lines += ["|---|---|---:|---:|---:|---|---|", *map(_row, entries, entries.values())]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")
