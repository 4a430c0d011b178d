#include "runtime/loader.h"

#include "generator/compiler.h"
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
        if (!status) status = device->ops->load(device, binary->bytes, binary->size, &module->handle);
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
    if (unit->fresh) kiln_store_put_binary(device->context->store, &unit->binary);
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

static bool launches(const struct program *program) {
    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].kind == STEP_LAUNCH) return true;
    return false;
}

kiln_status kiln_prepare(const struct visit *visit, const struct binding *binding,
                         enum program_kind kind, const char *config, struct arena *arena,
                         struct program *program) {
    struct device *device = visit->device;
    KILN_TRY(kiln_generate_program(device->context->generator, binding, kind, config,
                                   &device->target, arena, program));
    if (!launches(program)) return KILN_OK;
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

struct entry {
    struct program program;
    int unit;
    kiln_status status; /* of generating it */
    const char *message;
};

struct batch {
    const struct visit *visit;
    struct entry *entries;
    struct unit *units;
    int *build_of; /* by unit: its place in `builds`, or -1 */
    struct build *builds;
    int unit_count, build_count;
    struct pool *pool;
    struct arena arena;
};

static int unit_for(struct batch *batch, const char *source, bool may_compile) {
    struct device *device = batch->visit->device;
    struct digest key = kiln_binary_key(source, &device->target);
    for (int i = 0; i < batch->unit_count; i++)
        if (strcmp(batch->units[i].key.hex, key.hex) == 0) return i;
    int index = batch->unit_count++;
    batch->units[index] = (struct unit){.key = key, .source = source};
    batch->build_of[index] = -1;
    if (!unit_find(&batch->units[index], device, &batch->arena) && may_compile) {
        batch->build_of[index] = batch->build_count;
        batch->builds[batch->build_count++] = (struct build){.source = source, .target = &device->target};
    }
    return index;
}

kiln_status kiln_batch_start(const struct visit *visit, const struct binding *binding,
                             const struct configs *configs, bool may_compile, struct batch **batch) {
    struct batch *made = *batch = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    size_t count = (size_t)configs->count;
    made->visit = visit;
    made->entries = kiln_arena_alloc(&made->arena, count, sizeof *made->entries);
    made->units = kiln_arena_alloc(&made->arena, count, sizeof *made->units);
    made->build_of = kiln_arena_alloc(&made->arena, count, sizeof *made->build_of);
    made->builds = kiln_arena_alloc(&made->arena, count, sizeof *made->builds);
    if (!made->entries || !made->units || !made->build_of || !made->builds) return KILN_NO_MEMORY();

    struct device *device = visit->device;
    for (size_t i = 0; i < count; i++) {
        struct entry *entry = &made->entries[i];
        entry->status = kiln_generate_program(device->context->generator, binding, PROGRAM_PLAN,
                                              configs->items[i], &device->target, &made->arena,
                                              &entry->program);
        if (!entry->status) entry->unit = unit_for(made, entry->program.source, may_compile);
        if (entry->status) entry->message = kiln_arena_format(&made->arena, "%s", kiln_last_error());
        if (entry->status && !entry->message) return KILN_NO_MEMORY();
    }
    return kiln_pool_start(made->builds, made->build_count, &made->pool);
}

kiln_status kiln_batch_load(struct batch *batch, int index, const struct program **program) {
    struct device *device = batch->visit->device;
    struct entry *entry = &batch->entries[index];
    if (entry->status) return KILN_FAIL(entry->status, "%s", entry->message);
    struct unit *unit = &batch->units[entry->unit];
    if (!unit->handle && !unit->binary.bytes) {
        int build = batch->build_of[entry->unit];
        if (build < 0) return KILN_FAIL(KILN_ERROR_UNAVAILABLE, "it has not been compiled");
        KILN_TRY(kiln_pool_wait(batch->pool, build));
        KILN_TRY(unit_adopt(unit, &batch->builds[build], &batch->arena));
    }
    KILN_TRY(unit_load(unit, device, &batch->arena));
    *program = &entry->program;
    return find_kernels(device, unit->handle, &entry->program);
}

void kiln_batch_keep(struct batch *batch, int index) {
    unit_keep(&batch->units[batch->entries[index].unit], batch->visit->device);
}

void kiln_batch_end(struct batch *batch) {
    if (!batch) return;
    struct device *device = batch->visit->device;
    device->context->compiled += (uint64_t)kiln_pool_stop(batch->pool);
    for (int i = 0; i < batch->unit_count; i++) {
        if (batch->units[i].unkept) device->ops->unload(device, batch->units[i].handle);
        free(batch->units[i].unkept);
    }
    for (int i = 0; i < batch->build_count; i++) kiln_arena_free(&batch->builds[i].arena);
    kiln_arena_free(&batch->arena);
    free(batch);
}
