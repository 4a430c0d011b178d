/* Failures: a status for the caller's code, and a per-thread message for its user. */
#ifndef KILN_BASE_ERROR_H
#define KILN_BASE_ERROR_H

#include <kiln/kiln.h>

#define KILN_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))
#define KILN_COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum { KILN_MESSAGE_SIZE = 2048 };

/* Sets this thread's message. kiln_last_error() may be one of the arguments. */
void kiln_set_error(const char *format, ...) KILN_PRINTF(1);

#define KILN_FAIL(status, ...) (kiln_set_error(__VA_ARGS__), (kiln_status)(status))
#define KILN_BAD_INPUT(...) KILN_FAIL(KILN_ERROR_INPUT, __VA_ARGS__)
#define KILN_NO_MEMORY() KILN_FAIL(KILN_ERROR_MEMORY, "out of host memory")

/* Returns a failure to the caller. For use where the function holds nothing to release. */
#define KILN_TRY(call)                                                                             \
    do {                                                                                           \
        kiln_status tried = (call);                                                                \
        if (tried != KILN_OK) return tried;                                                        \
    } while (0)

#endif
