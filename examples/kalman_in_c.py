"""Export the Kalman filter of kalman_fit.py and its gradient, and run both from a C program.

Exporting needs no C compiler. Building kalman_in_c.c needs `cc`.

    python examples/kalman_in_c.py [FOLDER]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from kalman_fit import TRUE_NOISE, kalman_filter, loss_and_gradient, simulate

import treadle as td


def build(folder):
    """Write the two exports into a folder, and link them into one program."""
    examples = np.log(TRUE_NOISE), simulate(10)[1]
    td.export(folder / "kalman", td.jit(kalman_filter, shapes={"measured": "steps 2"}), *examples)
    td.export(folder / "slopes", td.jit(loss_and_gradient, shapes={"data": "steps 2"}), *examples)
    source, program = Path(__file__).with_suffix(".c"), folder / "kalman_in_c"
    objects = [folder / "kalman.o", folder / "slopes.o"]
    command = ["cc", "-I", folder, source, *objects, "-o", program, "-lm", "-lpthread"]
    subprocess.run(command, check=True)
    return program


def run(program, log_noise, measured):
    """The surprise, its gradient and the positions, as the program prints them."""
    text = " ".join(map(repr, [len(measured), *log_noise.tolist(), *measured.ravel().tolist()]))
    done = subprocess.run([program], input=text, capture_output=True, text=True, check=True)
    numbers = np.array(done.stdout.split(), float)
    return numbers[0], numbers[1:3], numbers[3:].reshape(-1, 2)


def main(folder="build"):
    Path(folder).mkdir(exist_ok=True)
    program, log_noise = build(Path(folder).resolve()), np.log(TRUE_NOISE)
    for steps in (50, 600):
        measured = simulate(steps)[1]
        surprise, gradient, _ = run(program, log_noise, measured)
        in_numpy = kalman_filter(log_noise, measured)[0]
        print(f"{steps} steps: {surprise:.9f} in C, {in_numpy:.9f} in NumPy; gradient {gradient}")


if __name__ == "__main__":
    main(*sys.argv[1:])
