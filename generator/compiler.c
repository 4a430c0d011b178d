#include "generator/compiler.h"

#include "base/system.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

enum {
    MOST_COMPILERS = 32,   /* for the memory that each takes */
    STACK_BYTES = 16 << 20 /* NVRTC recurses deeply, and a process may have set a small default */
};

kiln_status kiln_build_binary(struct build *build) {
    return build->target->simulated ? kiln_cxx_compile(build) : kiln_nvrtc_compile(build);
}

int kiln_most_compilers(void) {
    return kiln_cores() < MOST_COMPILERS ? kiln_cores() : MOST_COMPILERS;
}

bool kiln_start_compiler(void *(*work)(void *), void *argument, pthread_t *thread) {
    pthread_attr_t attributes;
    sigset_t all, theirs;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &theirs);
    bool started = pthread_create(thread, &attributes, work, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &theirs, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

struct digest kiln_binary_key(const char *source, const struct target *target) {
    struct utsname host = {0};
    if (target->simulated) uname(&host);
    char recipe[512];
    snprintf(recipe, sizeof recipe, "%s %s%s %s", kiln_fingerprint(source).hex,
             kiln_target_name(target).text, host.machine,
             target->simulated ? kiln_cxx_options : kiln_nvrtc_options);
    return kiln_digest(recipe, strlen(recipe));
}
