#include "runtime/tune/prebuild.h"

#include "base/system.h"
#include "generator/compiler.h"
#include "runtime/launch/store.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { NICENESS = 10, BINARIES_PER_WRITE = 8, MOST_EXIT_HANDLERS = 256 };

struct item {
    struct prebuild *prebuild;
    const struct binding *binding;
    kiln_chooser choose; /* in its place */
    void *user;
    struct prebuilt entry;
    struct item *next;
};

struct prebuilder {
    kiln_context *context;
    kiln_context silent; /* what a store needs of that, with no log */
    struct item *queue, **tail;
    enum priority priority;
    int workers;
    bool hurried, stopped;
    struct prebuilder *next;
};

/* One lock is over all prebuilders, since an exit or a fork concerns them all. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress =
    PTHREAD_COND_INITIALIZER; /* an item is built, or a worker has ended */
static struct prebuilder *prebuilders;

/* ---- Exits and forks ------------------------------------------------------------------------- */

/* NVRTC must not be compiling when its destructors run. */
static void at_exit(void) {
    pthread_mutex_lock(&lock);
    for (struct prebuilder *each = prebuilders; each; each = each->next) each->stopped = true;
    for (struct prebuilder *each = prebuilders; each;) {
        bool busy = each->workers > 0;
        if (busy) pthread_cond_wait(&progress, &lock); /* meanwhile, the list may change */
        each = busy ? prebuilders : each->next;
    }
    pthread_mutex_unlock(&lock);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }

/* The child has none of the threads, so what they had begun will never be built. */
static void in_child(void) {
    for (struct prebuilder *each = prebuilders; each; each = each->next) {
        each->stopped |= each->workers > 0;
        each->workers = 0;
    }
    progress = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

/* With the lock held. Exit handlers run latest first, and NVRTC registers more of them in its first
 * compiles. So this one is registered anew around those. */
static void watch_exits(void) {
    static int registered;
    if (registered < MOST_EXIT_HANDLERS) registered += atexit(at_exit) == 0;
}

/* The exiting thread's own destructors run before any handler. glibc keeps them for C++. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
extern int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *library);
extern void *__dso_handle;
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void at_main_threads_exit(void *nothing) { at_exit(); }

__attribute__((constructor)) static void watch_the_main_thread(void) {
    if (gettid() == getpid()) __cxa_thread_atexit_impl(at_main_threads_exit, NULL, &__dso_handle);
}

/* ---- Workers --------------------------------------------------------------------------------- */

/* It has a Lua state of its own, and writes its binaries several at a time. */
struct worker {
    struct prebuilder *prebuilder;
    struct generator *generator;
    struct binary unwritten[BINARIES_PER_WRITE];
    int count;
    struct arena arena; /* of those */
};

static void write_binaries(struct worker *worker) {
    if (worker->count)
        kiln_store_put_binaries(worker->prebuilder->silent.store, worker->unwritten, worker->count);
    worker->count = 0;
    kiln_arena_free(&worker->arena);
}

/* Configs often share a source. The first to name it is to compile it. */
static bool enlist(struct prebuild *prebuild, struct prebuilt *entry, bool launches) {
    struct digest key =
        launches ? kiln_binary_key(entry->program.source, prebuild->target) : entry->key;
    pthread_mutex_lock(&lock);
    bool first = launches && !kiln_prebuilt_find(prebuild->programs, &key);
    if (first) entry->key = key;
    entry->next = prebuild->programs;
    prebuild->programs = entry;
    pthread_mutex_unlock(&lock);
    return first;
}

static kiln_status compile(struct worker *worker, struct prebuilt *entry, struct build *build) {
    worker->prebuilder->context->compiled++;
    KILN_TRY(kiln_build_binary(build));
    const char *key = kiln_arena_text(&worker->arena, entry->key.hex);
    if (key &&
        kiln_binary_of(build, key, &worker->arena, &worker->unwritten[worker->count]) == KILN_OK)
        worker->count++;
    return kiln_binary_of(build, entry->key.hex, &entry->arena, &entry->binary);
}

static kiln_status generate(struct worker *worker, struct item *item) {
    struct prebuilder *prebuilder = worker->prebuilder;
    struct prebuilt *entry = &item->entry;
    if (!worker->generator)
        KILN_TRY(kiln_generator_open(prebuilder->context->options.op_path, &worker->generator));
    if (item->choose)
        return item->choose(item->user, worker->generator, prebuilder->silent.store,
                            &entry->program);
    KILN_TRY(kiln_generate_program(worker->generator, item->binding, entry->kind, entry->config,
                                   item->prebuild->target, &entry->arena, &entry->program));
    entry->family = item->binding->family;
    return KILN_OK;
}

static void build_item(struct worker *worker, struct item *item) {
    struct prebuilt *entry = &item->entry;
    bool launches = generate(worker, item) == KILN_OK && kiln_program_launches(&entry->program);
    struct build build = {.source = entry->program.source, .target = item->prebuild->target};
    struct binary stored;
    if (enlist(item->prebuild, entry, launches) &&
        !kiln_store_binary(worker->prebuilder->silent.store, entry->key.hex, &build.arena, &stored))
        (void)compile(worker, entry, &build);
    kiln_arena_free(&build.arena);
}

/* With the lock held, which it lets go of meanwhile. */
static void take_item(struct worker *worker) {
    struct prebuilder *prebuilder = worker->prebuilder;
    struct item *item = prebuilder->queue;
    prebuilder->queue = item->next;
    if (!item->next) prebuilder->tail = &prebuilder->queue;
    pthread_mutex_unlock(&lock);
    build_item(worker, item);
    pthread_mutex_lock(&lock);
    item->prebuild->unbuilt--;
    pthread_cond_broadcast(&progress);
    watch_exits();
}

static int most_workers(const struct prebuilder *prebuilder) {
    int cores = kiln_most_compilers();
    return prebuilder->priority == PRIORITY_IDLE && !prebuilder->hurried ? (cores + 1) / 2 : cores;
}

/* With the lock held. */
static bool has_work(const struct prebuilder *prebuilder) {
    return prebuilder->queue && !prebuilder->stopped &&
           prebuilder->workers <= most_workers(prebuilder);
}

static void *work(void *argument) {
    struct prebuilder *prebuilder = argument;
    struct worker worker = {.prebuilder = prebuilder};
    if (prebuilder->priority == PRIORITY_IDLE)
        setpriority(PRIO_PROCESS, (id_t)gettid(), getpriority(PRIO_PROCESS, 0) + NICENESS);
    pthread_mutex_lock(&lock);
    do {
        while (has_work(prebuilder) && worker.count < BINARIES_PER_WRITE) take_item(&worker);
        bool last = !has_work(prebuilder);
        pthread_mutex_unlock(&lock);
        write_binaries(&worker);
        if (last) kiln_generator_close(worker.generator), worker.generator = NULL;
        pthread_mutex_lock(&lock);
    } while (has_work(prebuilder) || worker.generator);
    prebuilder->workers--;
    pthread_cond_broadcast(&progress);
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* With the lock held. */
static void add_worker(struct prebuilder *prebuilder) {
    pthread_t thread;
    watch_exits();
    if (!kiln_start_compiler(work, prebuilder, &thread)) return;
    pthread_detach(thread);
    prebuilder->workers++;
}

/* ---- The owner's side ------------------------------------------------------------------------ */

kiln_status kiln_prebuilder_create(kiln_context *context, enum priority priority,
                                   struct prebuilder **prebuilder) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct prebuilder *made = *prebuilder = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    made->context = context;
    made->priority = priority;
    made->tail = &made->queue;
    made->silent.options = context->options;
    made->silent.options.log = NULL;
    made->silent.binary_limit = context->binary_limit;
    made->silent.lock_seconds = context->lock_seconds;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
    made->next = prebuilders;
    prebuilders = made;
    pthread_mutex_unlock(&lock);
    return kiln_store_create(&made->silent, &made->silent.store);
}

void kiln_prebuilder_hurry(struct prebuilder *prebuilder, bool hurry) {
    if (!prebuilder) return;
    pthread_mutex_lock(&lock);
    prebuilder->hurried = hurry;
    for (int i = prebuilder->workers; i < most_workers(prebuilder) && has_work(prebuilder); i++)
        add_worker(prebuilder);
    pthread_mutex_unlock(&lock);
}

void kiln_prebuilder_stop(struct prebuilder *prebuilder) {
    pthread_mutex_lock(&lock);
    if (prebuilder) prebuilder->stopped = true;
    pthread_mutex_unlock(&lock);
}

void kiln_prebuilder_destroy(struct prebuilder *prebuilder) {
    if (!prebuilder) return;
    kiln_prebuilder_stop(prebuilder);
    pthread_mutex_lock(&lock);
    while (prebuilder->workers) pthread_cond_wait(&progress, &lock);
    struct prebuilder **link = &prebuilders;
    while (*link != prebuilder) link = &(*link)->next;
    *link = prebuilder->next;
    pthread_mutex_unlock(&lock);
    kiln_store_destroy(prebuilder->silent.store);
    free(prebuilder);
}

bool kiln_prebuilder_stopped(struct prebuilder *prebuilder) {
    pthread_mutex_lock(&lock);
    bool stopped = prebuilder->stopped;
    pthread_mutex_unlock(&lock);
    return stopped;
}

/* If there is no thread for it, whoever needs the program compiles it. */
static kiln_status enqueue(struct prebuilder *prebuilder, struct item wanted) {
    pthread_mutex_lock(&lock);
    struct item *item = kiln_arena_alloc(&wanted.prebuild->arena, 1, sizeof *item);
    if (item && !prebuilder->stopped && prebuilder->workers < most_workers(prebuilder))
        add_worker(prebuilder);
    if (item && prebuilder->workers) {
        *item = wanted;
        *prebuilder->tail = item;
        prebuilder->tail = &item->next;
        wanted.prebuild->unbuilt++;
    }
    pthread_mutex_unlock(&lock);
    return item ? KILN_OK : KILN_NO_MEMORY();
}

kiln_status kiln_prebuild(struct prebuilder *prebuilder, struct prebuild *prebuild,
                          const struct binding *binding, enum program_kind kind,
                          const char *config) {
    return enqueue(prebuilder,
                   (struct item){prebuild, binding, .entry = {.kind = kind, .config = config}});
}

kiln_status kiln_prebuild_chosen(struct prebuilder *prebuilder, struct prebuild *prebuild,
                                 kiln_chooser choose, void *user) {
    return enqueue(prebuilder, (struct item){prebuild, .choose = choose, .user = user});
}

bool kiln_prebuild_claim(struct prebuilder *prebuilder, struct prebuild *prebuild) {
    int called_off = 0;
    pthread_mutex_lock(&lock);
    struct item **link = &prebuilder->queue;
    while (*link) {
        if ((*link)->prebuild == prebuild)
            *link = (*link)->next, called_off++;
        else
            link = &(*link)->next;
    }
    prebuilder->tail = link;
    prebuild->unbuilt -= called_off;
    while (prebuild->unbuilt && prebuilder->workers) pthread_cond_wait(&progress, &lock);
    bool built = !called_off && !prebuild->unbuilt;
    pthread_mutex_unlock(&lock);
    return built;
}

void kiln_prebuild_free(struct prebuild *prebuild) {
    for (struct prebuilt *entry = prebuild->programs; entry; entry = entry->next)
        kiln_arena_free(&entry->arena);
    prebuild->programs = NULL;
    kiln_arena_free(&prebuild->arena);
}
