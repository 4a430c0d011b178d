#include "tests/fuzz/fuzz.h"

static void fuzz(char *bytes, size_t size, struct arena *arena) {
    struct invocation call = {.context = shared_context()};
    struct workload workload;
    if (taken(cli_read_workload(&call, "input", bytes, size, &workload)))
        insist(workload.count > 0 && workload.items[workload.count - 1].key);
    kiln_arena_free(&call.arena);
}
