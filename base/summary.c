#include "base/summary.h"

#include <stdlib.h>

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

struct summary kiln_summarize(double *samples, int count) {
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    double median = (samples[(count - 1) / 2] + samples[count / 2]) / 2;
    double range = samples[count - 1 - count / 4] - samples[count / 4];
    return (struct summary){median, median > 0 ? range / median : 0};
}
