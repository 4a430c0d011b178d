/* What a set of timings comes to. */
#ifndef KILN_BASE_SUMMARY_H
#define KILN_BASE_SUMMARY_H

struct summary {
    double median;
    double spread; /* the interquartile range, over the median */
};

/* Sorts the samples. */
struct summary kiln_summarize(double *samples, int count);

#endif
