#include "generator/compiler.h"

#include "base/system.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/utsname.h>

kiln_status kiln_compile(struct build *build) {
    return build->target->simulated ? kiln_cxx_compile(build) : kiln_nvrtc_compile(build);
}

struct target_name kiln_target_name(const struct target *target) {
    struct target_name name = {"host"};
    if (!target->simulated)
        snprintf(name.text, sizeof name.text, "sm_%d%s", target->arch, target->arch == 90 ? "a" : "");
    return name;
}

kiln_status kiln_parse_arch(const char *text, int *arch) {
    char *end = NULL;
    long number = strtol(strncasecmp(text, "sm_", 3) == 0 ? text + 3 : text, &end, 10);
    if (number < 80 || number > 999 || (*end && (number != 90 || strcasecmp(end, "a") != 0)))
        return KILN_BAD_INPUT("'%s' is not an architecture that Kiln supports: expected sm_80 or "
                              "later, such as sm_86 or sm_90a",
                              text);
    *arch = (int)number;
    return KILN_OK;
}

struct digest kiln_binary_key(const char *source, const struct target *target) {
    struct utsname host = {0};
    if (target->simulated) uname(&host);
    char recipe[512];
    snprintf(recipe, sizeof recipe, "%s %s%s %s", kiln_digest(source, strlen(source)).hex,
             kiln_target_name(target).text, host.machine,
             target->simulated ? kiln_cxx_options : kiln_nvrtc_options);
    return kiln_digest(recipe, strlen(recipe));
}

/* NVRTC recurses deeply, and a process may have set a small default. */
enum { WORKER_STACK = 16 << 20 };

struct outcome {
    bool done;
    kiln_status status;
    const char *message;
};

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t finished;
    struct build *builds;
    int count, begun;
    struct outcome *outcomes;
    pthread_t *workers;
    int worker_count;
    struct arena arena;
};

static void *work(void *argument) {
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (pool->begun < pool->count) {
        int index = pool->begun++;
        struct build *build = &pool->builds[index];
        pthread_mutex_unlock(&pool->lock);
        struct outcome outcome = {.done = true, .status = kiln_compile(build)};
        if (outcome.status) outcome.message = kiln_arena_format(&build->arena, "%s", kiln_last_error());
        pthread_mutex_lock(&pool->lock);
        pool->outcomes[index] = outcome;
        pthread_cond_broadcast(&pool->finished);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

kiln_status kiln_pool_start(struct build *builds, int count, struct pool **pool) {
    struct pool *made = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    int wanted = count < kiln_cores() ? count : kiln_cores();
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->finished, NULL);
    made->builds = builds;
    made->count = count;
    made->outcomes = kiln_arena_alloc(&made->arena, (size_t)count, sizeof *made->outcomes);
    made->workers = kiln_arena_alloc(&made->arena, (size_t)wanted, sizeof *made->workers);
    if (!made->outcomes || !made->workers) {
        kiln_pool_stop(made);
        return KILN_NO_MEMORY();
    }
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK);
    while (made->worker_count < wanted &&
           pthread_create(&made->workers[made->worker_count], &attributes, work, made) == 0)
        made->worker_count++;
    pthread_attr_destroy(&attributes);
    if (!made->worker_count) work(made);
    *pool = made;
    return KILN_OK;
}

kiln_status kiln_pool_wait(struct pool *pool, int index) {
    pthread_mutex_lock(&pool->lock);
    while (!pool->outcomes[index].done) pthread_cond_wait(&pool->finished, &pool->lock);
    struct outcome outcome = pool->outcomes[index];
    pthread_mutex_unlock(&pool->lock);
    if (outcome.status == KILN_OK) return KILN_OK;
    return outcome.message ? KILN_FAIL(outcome.status, "%s", outcome.message) : KILN_NO_MEMORY();
}

int kiln_pool_stop(struct pool *pool) {
    if (!pool) return 0;
    pthread_mutex_lock(&pool->lock);
    int ran = pool->count = pool->begun;
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i], NULL);
    pthread_cond_destroy(&pool->finished);
    pthread_mutex_destroy(&pool->lock);
    kiln_arena_free(&pool->arena);
    free(pool);
    return ran;
}
