/* Reads a count, two log noise levels and that many measurements. See kalman_in_c.py. */

#include <stdio.h>
#include <stdlib.h>

#include "kalman.h"
#include "slopes.h"

int main(void) {
    long steps;
    double log_noise[2], surprise, gradient[2];
    char message[KALMAN_MESSAGE_SIZE];
    if (scanf("%ld %lf %lf", &steps, &log_noise[0], &log_noise[1]) != 3) return 2;

    double *measured = malloc(2 * steps * sizeof(double));
    double *positions = malloc(2 * steps * sizeof(double));
    double *variances = malloc(2 * steps * sizeof(double));
    for (long k = 0; k < 2 * steps; k++)
        if (scanf("%lf", &measured[k]) != 1) return 2;

    if (kalman(2, steps, log_noise, measured, &surprise, positions, variances, message) ||
        slopes(2, steps, log_noise, measured, &surprise, gradient, message)) {
        fprintf(stderr, "%s\n", message);
        return 1;
    }
    printf("%.17g\n%.17g %.17g\n", surprise, gradient[0], gradient[1]);
    for (long t = 0; t < steps; t++) printf("%.17g %.17g\n", positions[2 * t], positions[2 * t + 1]);
    free(measured);
    free(positions);
    free(variances);
    return 0;
}
