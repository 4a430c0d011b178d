/* A context: its options, its devices, and what it has learnt so far. */
#ifndef KILN_RUNTIME_CONTEXT_H
#define KILN_RUNTIME_CONTEXT_H

#include "runtime/device/device.h"

#include <pthread.h>
#include <stdatomic.h>

enum { KILN_PLAN_CHAINS = 1024 };

struct kiln_context {
    /* Fixed at creation. The environment and the defaults are folded into `options`, except that
     * on the simulator `mode` may remain KILN_MODE_DEFAULT. */
    kiln_options options;
    struct device_choice choice;
    bool database_named; /* by the option, so that it must exist to be read */
    double plan_seconds; /* `tune_seconds` as given: in the background mode, 0 is no limit */
    double binary_limit; /* bytes, in the user's database */
    int lock_seconds;    /* how long to wait for a locked one */
    struct generator *generator;
    struct store *store;
    struct prebuilder *prebuilder; /* in the background mode: for searches, on idle cores */
    struct prebuilder *forerunner; /* and for kiln_foresee, which the program will wait for */
    struct shared *shared;         /* with its siblings */
    struct arena arena;

    pthread_mutex_t lock; /* over the lists here and in the devices; only ever held briefly */
    struct device *devices;
    kiln_plan *plans[KILN_PLAN_CHAINS]; /* kiln_run's, by a hash of the call */

    pthread_mutex_t tuning;    /* one search at a time, or they would spoil each other's timings */
    pthread_mutex_t foresight; /* over the devices' `foreseen` */
    atomic_uint_fast64_t compiled, timed;
};

void kiln_log(const kiln_context *context, kiln_log_level level, const char *format, ...)
    KILN_PRINTF(3);

/* kiln_generate_binding, under the context's options. */
kiln_status kiln_bind(const kiln_context *context, const char *problem, const kiln_arg *args,
                      size_t count, unsigned flags, struct arena *arena, struct binding *binding);

/* While it lasts, a device is current, and other threads' graph captures do not restrict this one.
 */
struct device_scope {
    kiln_context *context;
    struct device *device;
    kiln_stream stream;
    bool switched;
    int capture_mode;
    const struct prebuilt *prebuilt; /* what is at hand within it */
};

/* Finds the device that serves `stream` on this thread, and makes it current. */
kiln_status kiln_enter(kiln_context *context, kiln_stream stream, struct device_scope *scope);

/* Leaves the thread as kiln_enter found it. Takes a zeroed scope too. Returns `status`. */
kiln_status kiln_leave(struct device_scope *scope, kiln_status status);

/* Memory in the scope's stream, from the caller's allocator if there is one. 0 bytes give NULL. */
kiln_status kiln_acquire(const struct device_scope *scope, size_t bytes, void **memory);
void kiln_release(const struct device_scope *scope, void *memory);

/* Copies in any direction, and waits. */
kiln_status kiln_transfer(const struct device_scope *scope, void *to, const void *from,
                          size_t bytes);

#endif
