#include "runtime/tune/batch.h"

#include "base/system.h"
#include "generator/pool.h"
#include "runtime/launch/loader.h"
#include "runtime/launch/store.h"

#include <stdlib.h>
#include <string.h>

/* How far a batch works ahead of its user, for each core. Emitting takes milliseconds, so it is
 * done as the compilers need it, and not at all for configs that a search never reaches. */
enum { ORDERS_AHEAD = 2, CONFIGS_AHEAD = 8 };

struct task {
    struct unit unit;
    struct order order; /* with no source if the unit was at hand, or may not be compiled */
    struct task *next;
};

struct entry {
    const char *config;
    struct program program;
    bool ordered;      /* it was the first with its source, and had that compiled */
    struct task *task; /* NULL if it could not be generated, and then: */
    kiln_status status;
    const char *message;
    struct entry *next;
};

struct batch {
    const struct device_scope *scope;
    const struct binding *binding;
    bool may_compile;
    struct entry *entries; /* the latest first */
    struct task *tasks;
    struct pool *pool;
    struct arena arena;
};

static kiln_status find_task(struct batch *batch, struct entry *entry) {
    struct device *device = batch->scope->device;
    const char *source = entry->program.source;
    struct digest key = kiln_binary_key(source, &device->target);
    for (entry->task = batch->tasks; entry->task; entry->task = entry->task->next)
        if (strcmp(entry->task->unit.key.hex, key.hex) == 0) return KILN_OK;
    struct task *task = kiln_arena_alloc(&batch->arena, 1, sizeof *task);
    if (!task) return KILN_NO_MEMORY();
    *task = (struct task){.unit = {.key = key, .source = source}, .next = batch->tasks};
    entry->task = batch->tasks = task;
    if (kiln_unit_find(&task->unit, batch->scope, &batch->arena) || !batch->may_compile)
        return KILN_OK;
    task->order.build = (struct build){.source = source, .target = &device->target};
    kiln_pool_submit(batch->pool, &task->order);
    entry->ordered = true;
    return KILN_OK;
}

static struct entry *find_entry(const struct batch *batch, const char *config) {
    struct entry *entry = batch->entries;
    while (entry && strcmp(entry->config, config) != 0) entry = entry->next;
    return entry;
}

/* Finds a config's entry, or generates it. NULL if memory runs out. */
static struct entry *reach(struct batch *batch, const char *config) {
    struct entry *entry = find_entry(batch, config);
    if (entry) return entry;
    entry = kiln_arena_alloc(&batch->arena, 1, sizeof *entry);
    if (!entry) return NULL;
    *entry = (struct entry){.config = config, .next = batch->entries};
    batch->entries = entry;
    entry->status = kiln_program_in(batch->scope, batch->binding, PROGRAM_PLAN, config,
                                    &batch->arena, &entry->program);
    if (!entry->status) entry->status = find_task(batch, entry);
    if (entry->status) entry->message = kiln_arena_text(&batch->arena, kiln_last_error());
    return entry;
}

kiln_status kiln_batch_start(const struct device_scope *scope, const struct binding *binding,
                             double deadline, struct batch **batch) {
    struct batch *made = *batch = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    *made = (struct batch){.scope = scope, .binding = binding, .may_compile = deadline > 0};
    return kiln_pool_start(deadline, &made->pool);
}

void kiln_batch_foresee(struct batch *batch, const char *const *configs, int count) {
    int cores = kiln_cores(), orders = 0;
    for (int i = 0; i < count && i < CONFIGS_AHEAD * cores && orders < ORDERS_AHEAD * cores; i++) {
        const struct entry *entry = reach(batch, configs[i]);
        orders += entry && entry->ordered;
    }
}

bool kiln_batch_under_way(struct batch *batch, const char *config) {
    const struct entry *entry = find_entry(batch, config);
    const struct task *task = entry ? entry->task : NULL;
    return task && (!task->order.build.source || kiln_pool_begun(batch->pool, &task->order));
}

kiln_status kiln_batch_load(struct batch *batch, const char *config,
                            const struct program **program) {
    struct entry *entry = reach(batch, config);
    if (!entry || !entry->task)
        return entry && entry->message ? KILN_FAIL(entry->status, "%s", entry->message)
                                       : KILN_NO_MEMORY();
    struct unit *unit = &entry->task->unit;
    struct order *order = &entry->task->order;
    if (!unit->handle && !unit->binary.bytes) {
        if (!order->build.source)
            return KILN_FAIL(KILN_ERROR_UNAVAILABLE, "it has not been compiled");
        KILN_TRY(kiln_pool_wait(batch->pool, order));
        KILN_TRY(kiln_unit_adopt(unit, &order->build, &batch->arena));
    }
    KILN_TRY(kiln_unit_load(unit, batch->scope, &batch->arena));
    *program = &entry->program;
    return kiln_unit_kernels(unit, batch->scope, &entry->program);
}

void kiln_batch_keep(struct batch *batch, const char *config) {
    kiln_unit_keep(&find_entry(batch, config)->task->unit, batch->scope);
}

void kiln_batch_store(struct batch *batch, const char *except) {
    const struct task *spared = find_entry(batch, except)->task;
    int count = 0;
    for (const struct task *task = batch->tasks; task; task = task->next) count++;
    struct binary *binaries = kiln_arena_alloc(&batch->arena, (size_t)count, sizeof *binaries);
    if (!binaries) return;
    count = 0;
    for (struct task *task = batch->tasks; task; task = task->next) {
        if (task == spared || !task->unit.fresh || !task->unit.unkept) continue;
        binaries[count++] = task->unit.binary;
        task->unit.fresh = false;
    }
    if (count) kiln_store_put_binaries(batch->scope->context->store, binaries, count);
}

void kiln_batch_end(struct batch *batch) {
    if (!batch) return;
    batch->scope->context->compiled += (uint64_t)kiln_pool_stop(batch->pool);
    for (struct task *task = batch->tasks; task; task = task->next) {
        kiln_unit_drop(&task->unit, batch->scope);
        kiln_arena_free(&task->order.build.arena);
    }
    kiln_arena_free(&batch->arena);
    free(batch);
}
