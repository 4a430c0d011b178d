#include "runtime/database/served.h"

#include "generator/compiler.h"
#include "runtime/database/standing.h"
#include "runtime/launch/store.h"

struct survey {
    struct db_call *call;
    const json_t *keys;
    json_t *binaries; /* the keys of the user's */
    json_t *taken;    /* for each device, the keys that have a winner */
    json_t *targets;  /* by device */
    struct winners winners;
};

static bool is_wanted(const struct survey *survey, const char *key, const char *device) {
    return (!survey->keys || json_object_get(survey->keys, key)) &&
           !json_object_get(json_object_get(survey->taken, device), key);
}

static void take(struct survey *survey, const struct winner *winner) {
    const char *device = winner->shape.device;
    if (!json_object_get(survey->taken, device)) {
        json_object_set_new_nocheck(survey->taken, device, json_object());
        json_object_set_new_nocheck(survey->targets, device, json_string(winner->target));
    }
    json_object_set_new_nocheck(json_object_get(survey->taken, device), winner->shape.key,
                                json_true());
    survey->winners.items[survey->winners.count++] = *winner;
}

/* A stale winner has run with another binary than it names. To find that takes generating its
 * source, which is worth while only for a workload's keys. */
static kiln_status add_shipped(struct survey *survey, const struct winner *winner,
                               struct arena *scratch) {
    struct assessment today;
    bool served = json_object_get(survey->binaries, winner->binary);
    if (!(served || survey->keys) || !is_wanted(survey, winner->shape.key, winner->shape.device))
        return KILN_OK;
    KILN_TRY(kiln_assess(survey->call->context, winner, NULL, scratch, &today));
    if (today.need_count && json_object_get(survey->binaries, today.needs[0].key.hex))
        take(survey, winner);
    return KILN_OK;
}

/* A miss does not describe its device, but any winner there does. */
static kiln_status add_knobless(struct survey *survey, const struct miss *miss,
                                struct arena *scratch) {
    struct arena *arena = &survey->call->arena;
    const char *target = json_string_value(json_object_get(survey->targets, miss->device));
    struct binding binding;
    struct assessment today;
    if (!target || !is_wanted(survey, miss->key, miss->device)) return KILN_OK;
    kiln_status status = kiln_generate_binding(survey->call->context->generator, miss->problem,
                                               NULL, 0, 0, scratch, &binding);
    if (status) return status == KILN_ERROR_MEMORY ? status : KILN_OK;
    struct winner winner = {
        .shape = {miss->key, miss->device, binding.space_version, .scale = binding.scale},
        .config = "",
        .fingerprint = "",
        .binary = "",
        .problem = miss->problem,
        .target = target,
        .searched_scale = binding.scale};
    KILN_TRY(kiln_assess(survey->call->context, &winner, NULL, scratch, &today));
    if (!today.need_count) return KILN_OK; /* as where the op has knobs */
    winner.shape.op = kiln_arena_text(arena, binding.op);
    winner.shape.family = kiln_arena_text(arena, binding.family);
    winner.fingerprint = kiln_arena_text(arena, kiln_fingerprint(today.needs[0].source).hex);
    winner.target = kiln_arena_text(arena, target);
    if (!winner.shape.op || !winner.shape.family || !winner.fingerprint || !winner.target)
        return KILN_NO_MEMORY();
    take(survey, &winner);
    return KILN_OK;
}

static kiln_status make_room(struct survey *survey, int more) {
    struct winners *winners = &survey->winners;
    struct winner *items = kiln_arena_alloc(&survey->call->arena,
                                            (size_t)winners->count + (size_t)more, sizeof *items);
    if (!items) return KILN_NO_MEMORY();
    for (int i = 0; i < winners->count; i++) items[i] = winners->items[i];
    winners->items = items;
    return KILN_OK;
}

static kiln_status add_all(struct survey *survey, const struct winners *own,
                           struct arena *scratch) {
    struct db_call *call = survey->call;
    struct store *store = call->context->store;
    struct binaries binaries;
    struct misses misses;
    KILN_TRY(kiln_tunedb_binaries(call->db, &call->arena, &binaries));
    for (int i = 0; i < binaries.count; i++)
        json_object_set_new_nocheck(survey->binaries, binaries.items[i].key, json_true());
    KILN_TRY(make_room(survey, own->count));
    for (int i = 0; i < own->count; i++) take(survey, &own->items[i]);
    for (int which = STORE_USER + 1; which < kiln_store_count(store); which++) {
        struct winners shipped = kiln_store_winners(store, which, &call->arena);
        KILN_TRY(make_room(survey, shipped.count));
        for (int i = 0; i < shipped.count; i++, kiln_arena_free(scratch))
            KILN_TRY(add_shipped(survey, &shipped.items[i], scratch));
    }
    KILN_TRY(kiln_tunedb_misses(call->db, &call->arena, &misses));
    KILN_TRY(make_room(survey, misses.count));
    for (int i = 0; i < misses.count; i++, kiln_arena_free(scratch))
        KILN_TRY(add_knobless(survey, &misses.items[i], scratch));
    return KILN_OK;
}

kiln_status kiln_add_served(struct db_call *call, const json_t *keys, struct winners *winners) {
    struct survey survey = {call, keys, json_object(), json_object(), json_object(), {0}};
    struct arena scratch = {0};
    kiln_status status = add_all(&survey, winners, &scratch);
    kiln_arena_free(&scratch);
    json_decref(survey.binaries);
    json_decref(survey.taken);
    json_decref(survey.targets);
    *winners = survey.winners;
    return status;
}
