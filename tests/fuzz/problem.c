/* A problem that binds must bind again, from its own spelling and from its key, to the same key. */
#include "tests/fuzz/fuzz.h"

static void fuzz(char *bytes, size_t size, struct arena *arena) {
    struct binding first, again;
    if (!taken(kiln_bind(shared_context(), bytes, NULL, 0, 0, arena, &first))) return;
    insist(taken(kiln_bind(shared_context(), first.problem, NULL, 0, 0, arena, &again)));
    insist(strcmp(again.problem, first.problem) == 0 && strcmp(again.key, first.key) == 0);
    if (taken(kiln_bind(shared_context(), first.key, NULL, 0, 0, arena, &again)))
        insist(strcmp(again.key, first.key) == 0);
}
