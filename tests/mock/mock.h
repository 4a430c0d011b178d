/* A stand-in for the CUDA driver and NVRTC, in one library. Its "binaries" are their sources, and
 * its kernels compute nothing, so every candidate agrees with the reference. What it does keep
 * track of is resources, graph captures and a clock. A source steers it with these words:
 *
 *   mock_microseconds=T   what a launch adds to the clock
 *   mock_fault_after=N    the launch after N good ones spoils the process, as a bad address does
 *   mock_hang             a launch never returns
 *   mock_abort            the compiler aborts
 *
 * $MOCK_GPUS names the models, parted by commas. $MOCK_JITTER scales each time by up to so much, in
 * a way of its own in each process. Each compile takes $MOCK_COMPILE_SECONDS. The number of each
 * GPU that is opened is added to the file $MOCK_LOG. A GPU of the number $MOCK_FULL has no room for
 * a context. Contexts are green ones of $MOCK_GREEN multiprocessors, or clients of MPS with
 * $MOCK_MPS. */
#ifndef KILN_TESTS_MOCK_H
#define KILN_TESTS_MOCK_H

#include <stdatomic.h>

struct mock {
    int (*failure)(void);  /* if set, it is asked at each call for a CUresult to fail with */
    atomic_bool disturbed; /* timings come out once, twice and thrice as long, in turn */
    atomic_int wrong;      /* a kernel of so many microseconds spoils a copy that follows it */
    atomic_long live;      /* resources that have yet to be released */
    atomic_long drains;    /* waits for a whole context */
    atomic_long inits, launches; /* a captured launch counts at each replay */
};

#endif
