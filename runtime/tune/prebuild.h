/* Compiles on other cores, while the program runs, what it or a search is going to need.
 *
 * Its threads make no CUDA call, call no callback of the program's and take no lock of a context's,
 * so they cannot disturb a capture or hold up a call. They end when they run out of work. */
#ifndef KILN_RUNTIME_PREBUILD_H
#define KILN_RUNTIME_PREBUILD_H

#include "runtime/launch/loader.h"

/* Programs that belong together. Zero it and set the target. It must stay in place while any is
 * unbuilt.
 */
struct prebuild {
    const struct target *target;
    atomic_int unbuilt;
    struct prebuilt *programs; /* for the owner to read while none is unbuilt */
    struct arena arena;
};

/* At the idle priority it takes only half of the cores, and yields those to any other work. */
enum priority { PRIORITY_IDLE, PRIORITY_NORMAL };

kiln_status kiln_prebuilder_create(kiln_context *context, enum priority priority,
                                   struct prebuilder **prebuilder);

/* Lets it take all cores, while the program has nothing to do but wait. Takes NULL. */
void kiln_prebuilder_hurry(struct prebuilder *prebuilder, bool hurry);

/* It begins nothing more. Takes NULL. */
void kiln_prebuilder_stop(struct prebuilder *prebuilder);

/* Stops it, and waits for the compiles under way. Takes NULL. */
void kiln_prebuilder_destroy(struct prebuilder *prebuilder);

/* Whether it builds no more, since the process is ending or is a child that lacks its threads. */
bool kiln_prebuilder_stopped(struct prebuilder *prebuilder);

/* Has a program built, and its binary stored. If that fails the search will find out why. The
 * binding and the config must last until it is built. */
kiln_status kiln_prebuild(struct prebuilder *prebuilder, struct prebuild *prebuild,
                          const struct binding *binding, enum program_kind kind,
                          const char *config);

/* The same for a program that `choose` generates, or leaves empty, on a thread whose generator and
 * store it gets. */
typedef kiln_status (*kiln_chooser)(void *user, struct generator *generator, struct store *store,
                                    struct program *program);
kiln_status kiln_prebuild_chosen(struct prebuilder *prebuilder, struct prebuild *prebuild,
                                 kiln_chooser choose, void *user);

/* Calls off the programs that are not begun, and waits for the others. Says whether all were built.
 */
bool kiln_prebuild_claim(struct prebuilder *prebuilder, struct prebuild *prebuild);

/* None may still be compiling. */
void kiln_prebuild_free(struct prebuild *prebuild);

#endif
