#include "runtime/loader.h"

#include "base/system.h"
#include "generator/pool.h"
#include "runtime/store.h"

#include <stdlib.h>
#include <string.h>

/* A loaded binary that lives as long as its device. */
struct module {
    struct digest key;
    void *handle;
    struct module *next;
};

/* A distinct source, on its way to being loaded. */
struct unit {
    struct digest key;
    const char *source;
    struct binary binary;
    bool fresh; /* the binary is in no database yet */
    void *handle;
    struct module *unkept; /* ready for the device's list, while the unit still owns the handle */
};

static void *kept_handle(struct device *device, const struct digest *key) {
    pthread_mutex_lock(&device->context->lock);
    struct module *module = device->modules;
    while (module && strcmp(module->key.hex, key->hex) != 0) module = module->next;
    pthread_mutex_unlock(&device->context->lock);
    return module ? module->handle : NULL;
}

/* Says whether the source is at hand with no compiler. */
static bool unit_find(struct unit *unit, struct device *device, struct arena *arena) {
    unit->handle = kept_handle(device, &unit->key);
    return unit->handle ||
           kiln_store_binary(device->context->store, unit->key.hex, arena, &unit->binary);
}

static kiln_status unit_adopt(struct unit *unit, const struct build *build, struct arena *arena) {
    unit->binary = (struct binary){
        .key = unit->key.hex,
        .target = kiln_arena_format(arena, "%s", kiln_target_name(build->target).text),
        .compiler = kiln_arena_format(arena, "%s", build->compiler),
        .bytes = kiln_arena_copy(arena, build->binary, build->size),
        .size = build->size,
    };
    unit->fresh = true;
    if (unit->binary.target && unit->binary.compiler && unit->binary.bytes) return KILN_OK;
    unit->binary.bytes = NULL;
    return KILN_NO_MEMORY();
}

static kiln_status unit_compile(struct unit *unit, struct device *device, struct arena *arena) {
    struct build build = {.source = unit->source, .target = &device->target};
    device->context->compiled++;
    kiln_status status = kiln_compile(&build);
    if (!status) status = unit_adopt(unit, &build, arena);
    kiln_arena_free(&build.arena);
    return status;
}

static kiln_status unit_load(struct unit *unit, struct device *device, struct arena *arena) {
    if (unit->handle) return KILN_OK;
    struct module *module = calloc(1, sizeof *module);
    if (!module) return KILN_NO_MEMORY();
    const struct binary *binary = &unit->binary;
    kiln_status status = device->ops->load(device, binary->bytes, binary->size, &module->handle);
    if (status == KILN_ERROR_DEVICE && !unit->fresh) { /* stored by a host with a later CUDA */
        kiln_log(device->context, KILN_LOG_WARNING, "a stored binary from %s will not load: %s",
                 binary->compiler, kiln_last_error());
        status = unit_compile(unit, device, arena);
        if (!status)
            status = device->ops->load(device, binary->bytes, binary->size, &module->handle);
    }
    if (status) {
        free(module);
        return status;
    }
    module->key = unit->key;
    unit->handle = module->handle;
    unit->unkept = module;
    return KILN_OK;
}

static void unit_keep(struct unit *unit, struct device *device) {
    if (!unit->unkept) return;
    if (unit->fresh) kiln_store_put_binaries(device->context->store, &unit->binary, 1);
    pthread_mutex_lock(&device->context->lock);
    unit->unkept->next = device->modules;
    device->modules = unit->unkept;
    pthread_mutex_unlock(&device->context->lock);
    unit->unkept = NULL;
}

static kiln_status find_kernels(struct device *device, void *handle, struct program *program) {
    for (struct step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->kind == STEP_LAUNCH)
            KILN_TRY(device->ops->find(device, handle, step->name, &step->kernel));
    return KILN_OK;
}

kiln_status kiln_prepare(const struct visit *visit, const struct binding *binding,
                         enum program_kind kind, const char *config, struct arena *arena,
                         struct program *program) {
    struct device *device = visit->device;
    KILN_TRY(kiln_generate_program(device->context->generator, binding, kind, config,
                                   &device->target, arena, program));
    if (!kiln_program_launches(program)) return KILN_OK;
    struct arena scratch = {0};
    struct unit unit = {.key = kiln_binary_key(program->source, &device->target),
                        .source = program->source};
    kiln_status status = KILN_OK;
    if (!unit_find(&unit, device, &scratch)) status = unit_compile(&unit, device, &scratch);
    if (!status) status = unit_load(&unit, device, &scratch);
    unit_keep(&unit, device);
    if (!status) status = find_kernels(device, unit.handle, program);
    kiln_arena_free(&scratch);
    return status;
}

void kiln_modules_free(struct device *device, bool unload) {
    while (device->modules) {
        struct module *module = device->modules;
        device->modules = module->next;
        if (unload) device->ops->unload(device, module->handle);
        free(module);
    }
}

/* ---- Batches --------------------------------------------------------------------------------- */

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
    const struct visit *visit;
    const struct binding *binding;
    bool may_compile;
    struct entry *entries; /* the latest first */
    struct task *tasks;
    struct pool *pool;
    struct arena arena;
};

static kiln_status find_task(struct batch *batch, struct entry *entry) {
    struct device *device = batch->visit->device;
    const char *source = entry->program.source;
    struct digest key = kiln_binary_key(source, &device->target);
    for (entry->task = batch->tasks; entry->task; entry->task = entry->task->next)
        if (strcmp(entry->task->unit.key.hex, key.hex) == 0) return KILN_OK;
    struct task *task = kiln_arena_alloc(&batch->arena, 1, sizeof *task);
    if (!task) return KILN_NO_MEMORY();
    *task = (struct task){.unit = {.key = key, .source = source}, .next = batch->tasks};
    entry->task = batch->tasks = task;
    if (unit_find(&task->unit, device, &batch->arena) || !batch->may_compile) return KILN_OK;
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
    struct device *device = batch->visit->device;
    struct entry *entry = find_entry(batch, config);
    if (entry) return entry;
    entry = kiln_arena_alloc(&batch->arena, 1, sizeof *entry);
    if (!entry) return NULL;
    *entry = (struct entry){.config = config, .next = batch->entries};
    batch->entries = entry;
    entry->status = kiln_generate_program(device->context->generator, batch->binding, PROGRAM_PLAN,
                                          config, &device->target, &batch->arena, &entry->program);
    if (!entry->status) entry->status = find_task(batch, entry);
    if (entry->status) entry->message = kiln_arena_format(&batch->arena, "%s", kiln_last_error());
    return entry;
}

kiln_status kiln_batch_start(const struct visit *visit, const struct binding *binding,
                             double deadline, struct batch **batch) {
    struct batch *made = *batch = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    *made = (struct batch){.visit = visit, .binding = binding, .may_compile = deadline > 0};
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
    struct device *device = batch->visit->device;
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
        KILN_TRY(unit_adopt(unit, &order->build, &batch->arena));
    }
    KILN_TRY(unit_load(unit, device, &batch->arena));
    *program = &entry->program;
    return find_kernels(device, unit->handle, &entry->program);
}

void kiln_batch_keep(struct batch *batch, const char *config) {
    unit_keep(&find_entry(batch, config)->task->unit, batch->visit->device);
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
    if (count) kiln_store_put_binaries(batch->visit->device->context->store, binaries, count);
}

void kiln_batch_end(struct batch *batch) {
    if (!batch) return;
    struct device *device = batch->visit->device;
    device->context->compiled += (uint64_t)kiln_pool_stop(batch->pool);
    for (struct task *task = batch->tasks; task; task = task->next) {
        if (task->unit.unkept) device->ops->unload(device, task->unit.handle);
        free(task->unit.unkept);
        kiln_arena_free(&task->order.build.arena);
    }
    kiln_arena_free(&batch->arena);
    free(batch);
}
