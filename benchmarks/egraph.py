"""How large the e-graph grows on programs full of reshapes, slices and concats.

Each program is searched with every rule, and then without the rules that simplify.
"""

import sys
from pathlib import Path

from workloads import normal

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "tests/optimize")]

import networks
from graphs import traced

from treadle.optimize.rules import BUILT_IN
from treadle.optimize.search import find_best

PROGRAMS = {
    "200 reshapes": (networks.reshapes, (8, 15)),
    "10 convolutions": (networks.convolutions(), (2, 32, 32, 16)),
    "12-layer decoder": (networks.decoder(12), (128, 64)),
}
RULES = {"all": BUILT_IN, "no simplifiers": [rule for rule in BUILT_IN if not rule.simplifies]}
TITLES = "program|rules|graph|stop|rounds|peak|nodes|classes|result|search|apply|rebuild|total ms"


def row(name, graph, rules):
    runs = [find_best(graph, RULES[rules]) for _ in range(5)]
    best, report = min(runs, key=lambda run: run[1].total_time)
    times = (report.search_time, report.apply_time, report.rebuild_time, report.total_time)
    sizes = (max(report.growth).nodes, report.nodes, report.classes, len(list(best.walk())))
    start = (name, rules, len(list(graph.walk())), report.stop_reason, report.iterations)
    return *start, *sizes, *(f"{seconds * 1e3:.1f}" for seconds in times)


def main():
    rows = [TITLES.split("|"), ["---"] * (TITLES.count("|") + 1)]
    for name, (function, shape) in PROGRAMS.items():
        graph, _ = traced(function, normal(0, *shape))
        rows += [row(name, graph, rules) for rules in RULES]
    for cells in rows:
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
