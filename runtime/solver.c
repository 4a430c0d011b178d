#include "runtime/solver.h"

#include "base/system.h"
#include "generator/compiler.h"
#include "runtime/foresight.h"
#include "runtime/launch/loader.h"
#include "runtime/launch/record.h"
#include "runtime/tune/tuner.h"

#include <stdio.h>
#include <string.h>

/* Tuning starts so long after the latest miss, and so leaves a program's first step alone. */
static const double QUIET_SECONDS = 0.5;

/* One attempt to find a solution. `draft` has no config until one is adopted. */
struct lookup {
    const struct device_scope *scope;
    const struct binding *binding;
    struct shape_key shape;
    struct solution draft;
    const struct solution *stand_in; /* of another bucket: it serves where a compile is due */
    const char *source;              /* of the config last tried, unless a record served */
    struct arena scratch;
};

/* With the context's lock held. */
static struct solution *remembered(const struct lookup *lookup, bool provisional_will_do) {
    struct solution *solution = lookup->scope->device->solutions;
    while (solution && (strcmp(solution->key, lookup->binding->key) != 0 ||
                        strcmp(solution->pins, lookup->draft.pins) != 0 ||
                        (solution->provisional && !provisional_will_do)))
        solution = solution->next;
    return solution;
}

static const struct solution *recall(const struct lookup *lookup, bool provisional_will_do) {
    pthread_mutex_t *lock = &lookup->scope->context->lock;
    pthread_mutex_lock(lock);
    const struct solution *solution = remembered(lookup, provisional_will_do);
    pthread_mutex_unlock(lock);
    return solution;
}

static double bytes_of(const struct binding *binding) {
    struct frame frame;
    double bytes = 0;
    kiln_frame_init(binding, &frame);
    for (int s = 0; s < binding->slot_count; s++) {
        kiln_tensor tensor = kiln_frame_tensor(binding, &frame, s);
        bytes += (double)kiln_tensor_bytes(&tensor);
    }
    return bytes;
}

/* Moves the draft into the device's list, unless another thread has settled the key meanwhile. */
static kiln_status publish(struct lookup *lookup, const struct solution **solution) {
    const struct device_scope *scope = lookup->scope;
    struct solution *draft = &lookup->draft;
    struct solution *made = kiln_arena_alloc(&draft->arena, 1, sizeof *made);
    draft->key = kiln_arena_text(&draft->arena, lookup->binding->key);
    draft->family = kiln_arena_text(&draft->arena, lookup->binding->family);
    draft->scale = lookup->binding->scale;
    draft->bytes = bytes_of(lookup->binding);
    const char *pins = kiln_arena_text(&draft->arena, draft->pins);
    bool keyed = draft->origin != KILN_ORIGIN_REFERENCE && !*draft->pins && !draft->provisional;
    draft->problem = keyed ? kiln_arena_text(&draft->arena, lookup->binding->problem) : NULL;
    draft->searches &= keyed && *draft->config;
    if (!made || !draft->key || !draft->family || !pins || (keyed && !draft->problem))
        return KILN_NO_MEMORY();
    pthread_mutex_lock(&scope->context->lock);
    *solution = remembered(lookup, draft->provisional);
    if (!*solution) {
        *made = *draft;
        made->pins = pins;
        made->objection = kiln_solution_objection(scope->device, made);
        made->next = scope->device->solutions;
        *solution = scope->device->solutions = made;
        draft->arena = (struct arena){0};
        if (made->missed || kiln_solution_pending(made))
            scope->device->tuning_due = kiln_now() + QUIET_SECONDS;
    }
    pthread_mutex_unlock(&scope->context->lock);
    return KILN_OK;
}

/* A deterministic key would keep a stand-in for good. It still gains from what was compiled ahead.
 */
static void find_stand_in(struct lookup *lookup) {
    const struct solution *foreseen = kiln_foreseen(lookup->scope, lookup->binding);
    if (!lookup->binding->deterministic)
        lookup->stand_in = kiln_solution_nearest(lookup->scope, lookup->binding, foreseen);
}

static kiln_status adopt_stand_in(struct lookup *lookup) {
    kiln_solution_borrow(&lookup->draft, lookup->stand_in);
    return KILN_OK;
}

static kiln_status load_program(struct lookup *lookup, enum program_kind kind, const char *config) {
    const struct device_scope *scope = lookup->scope;
    struct solution *draft = &lookup->draft;
    lookup->source = NULL;
    if (kind == PROGRAM_PLAN &&
        kiln_record_load(scope, lookup->binding, config, &draft->arena, &draft->program))
        return KILN_OK;
    KILN_TRY(kiln_generate_program(scope->context->generator, lookup->binding, kind, config,
                                   &scope->device->target, &draft->arena, &draft->program));
    lookup->source = draft->program.source;
    return kiln_load(scope, &draft->program, /*may_compile=*/!lookup->stand_in);
}

static kiln_status adopt(struct lookup *lookup, const char *config, kiln_origin origin) {
    struct solution *draft = &lookup->draft;
    enum program_kind kind = origin == KILN_ORIGIN_REFERENCE ? PROGRAM_REFERENCE : PROGRAM_PLAN;
    if (!(config = kiln_arena_text(&draft->arena, config))) return KILN_NO_MEMORY();
    kiln_status status = load_program(lookup, kind, config);
    if (status == KILN_ERROR_UNAVAILABLE && lookup->stand_in) {
        draft->awaited = config;
        draft->awaited_origin = origin;
        return adopt_stand_in(lookup);
    }
    KILN_TRY(status);
    draft->origin = origin;
    draft->config = config;
    draft->chosen_scale = lookup->binding->scale;
    return KILN_OK;
}

/* A stored config is only a suggestion: the template may have changed, or the device differ. */
static kiln_status adopt_if_legal(struct lookup *lookup, const char *config, kiln_origin origin) {
    if (!config || lookup->draft.config) return KILN_OK;
    kiln_status status = adopt(lookup, config, origin);
    if (status != KILN_ERROR_INPUT) return status;
    kiln_log(lookup->scope->context, KILN_LOG_INFO, "passing over a stored winner: %s",
             kiln_last_error());
    return KILN_OK;
}

static kiln_status adopt_first_ranked(struct lookup *lookup, kiln_origin origin) {
    const struct device_scope *scope = lookup->scope;
    struct configs ranked;
    KILN_TRY(kiln_generate_configs(scope->context->generator, lookup->binding,
                                   &scope->device->target, &lookup->scratch, &ranked));
    return adopt(lookup, ranked.items[0], origin);
}

/* The user's winner, just tried, may be no longer legal. One that is stale, or whose search was cut
 * short, does serve, but the background mode searches its key again. */
static void judge(struct lookup *lookup, const struct winner *winner) {
    struct solution *draft = &lookup->draft;
    bool serves = draft->config;
    bool searchable = serves && !lookup->binding->empty &&
                      lookup->scope->context->options.mode == KILN_MODE_BACKGROUND;
    bool stale = searchable && lookup->source &&
                 strcmp(kiln_fingerprint(lookup->source).hex, winner->fingerprint) != 0;
    if (stale || !serves) draft->outdated = kiln_arena_text(&draft->arena, winner->fingerprint);
    draft->searches |= stale || (searchable && winner->effort == EFFORT_BRIEF);
}

/* Where there is no compiler, a winner without its binary gives way to a later file's. */
static kiln_status adopt_stored(struct lookup *lookup, const struct shape_key *shape) {
    struct store *store = lookup->scope->context->store;
    char lack[KILN_MESSAGE_SIZE] = "";
    for (int i = 0; i < kiln_store_count(store) && !lookup->draft.config; i++) {
        struct winner winner = kiln_store_winner(store, i, shape, &lookup->scratch);
        kiln_status status = adopt_if_legal(
            lookup, winner.config, i == STORE_USER ? KILN_ORIGIN_DATABASE : KILN_ORIGIN_SHIPPED);
        if (status == KILN_ERROR_UNAVAILABLE)
            snprintf(lack, sizeof lack, "%s", kiln_last_error());
        else
            KILN_TRY(status);
        if (i == STORE_USER && winner.config) judge(lookup, &winner);
    }
    if (lookup->draft.config || !*lack) return KILN_OK;
    return KILN_FAIL(KILN_ERROR_UNAVAILABLE,
                     "no database has the binary of the winner for '%s', and %s",
                     lookup->binding->key, lack);
}

static void record_miss(const struct lookup *lookup) {
    struct miss miss = {lookup->binding->key, lookup->shape.device, lookup->binding->problem, 1};
    kiln_store_put_misses(lookup->scope->context->store, &miss, 1);
}

static kiln_status adopt_nearest(struct lookup *lookup) {
    struct relative relatives[STORE_RELATIVES];
    if (lookup->stand_in && !lookup->draft.config) return adopt_stand_in(lookup);
    int count = kiln_store_relatives(lookup->scope->context->store, &lookup->shape,
                                     &lookup->scratch, relatives);
    for (int i = 0; i < count; i++)
        KILN_TRY(adopt_if_legal(lookup, relatives[i].winner.config, KILN_ORIGIN_NEAREST));
    return lookup->draft.config ? KILN_OK : adopt_first_ranked(lookup, KILN_ORIGIN_DEFAULT);
}

static kiln_status adopt_tuned(struct lookup *lookup, const struct frame *given) {
    kiln_context *context = lookup->scope->context;
    struct tuning tuning;
    struct search_request request = {.seconds = context->options.tune_seconds,
                                     .replace = lookup->draft.outdated != NULL};
    kiln_status status =
        kiln_run_search(lookup->scope, lookup->binding, given, &request, &lookup->scratch, &tuning);
    if (status == KILN_ERROR_MEMORY) {
        kiln_log(context, KILN_LOG_WARNING, "%s was not tuned: %s", lookup->binding->key,
                 kiln_last_error());
        record_miss(lookup);
        return adopt_nearest(lookup);
    }
    KILN_TRY(status);
    /* The first winner stored stands, so that processes which share the file agree. */
    const char *stored =
        kiln_store_winner(context->store, STORE_USER, &lookup->shape, &lookup->scratch).config;
    if (stored && strcmp(stored, tuning.winner.config) != 0)
        KILN_TRY(adopt_if_legal(lookup, stored, KILN_ORIGIN_DATABASE));
    return lookup->draft.config ? KILN_OK : adopt(lookup, tuning.winner.config, KILN_ORIGIN_TUNED);
}

/* One process tunes a key, and those that share its database wait for the winner. */
static kiln_status tune_under_lease(struct lookup *lookup, const struct frame *given) {
    const kiln_context *context = lookup->scope->context;
    int lease = kiln_store_lease(context->store, &lookup->shape, LEASE_SEARCH,
                                 KILN_LEASE_PATIENCE * context->options.tune_seconds);
    kiln_status status = adopt_stored(lookup, &lookup->shape);
    if (!status && !lookup->draft.config) status = adopt_tuned(lookup, given);
    kiln_tunedb_release(lease);
    return status;
}

static kiln_status tune_once(struct lookup *lookup, const struct frame *given,
                             const struct solution **solution) {
    pthread_mutex_t *tuning = &lookup->scope->context->tuning;
    kiln_status status = KILN_OK;
    pthread_mutex_lock(tuning);
    *solution = recall(lookup, false); /* the thread that held the lock may have tuned this key */
    if (!*solution) status = tune_under_lease(lookup, given);
    if (!*solution && !status) status = publish(lookup, solution);
    pthread_mutex_unlock(tuning);
    return status;
}

/* An op with no knobs has nothing to tune, so the frozen mode needs no winner for it. */
static kiln_status adopt_frozen(struct lookup *lookup) {
    const struct device_scope *scope = lookup->scope;
    struct configs ranked;
    KILN_TRY(kiln_generate_configs(scope->context->generator, lookup->binding,
                                   &scope->device->target, &lookup->scratch, &ranked));
    if (!*ranked.items[0]) return adopt(lookup, "", KILN_ORIGIN_DEFAULT);
    const char *lost = kiln_store_unreadable(scope->context->store);
    return KILN_FAIL(
        KILN_ERROR_NOT_TUNED, "the mode is frozen, and no database has a winner for '%s' on %s%s%s",
        lookup->binding->key, lookup->shape.device, lost ? "; cannot read " : "", lost ? lost : "");
}

/* No database knows the key. */
static kiln_status handle_miss(struct lookup *lookup, kiln_mode mode, bool capturing) {
    const struct binding *binding = lookup->binding;
    if (binding->empty) { /* there is nothing to time, and no reason to fail */
        lookup->draft.provisional = true;
        return adopt_nearest(lookup);
    }
    struct shape_key whole = lookup->shape; /* a share of a card makes do with the card's winner */
    whole.device = lookup->scope->device->whole_model;
    if (*whole.device && mode != KILN_MODE_TUNE) KILN_TRY(adopt_stored(lookup, &whole));
    if (mode == KILN_MODE_FROZEN) return lookup->draft.config ? KILN_OK : adopt_frozen(lookup);
    lookup->draft.provisional = mode == KILN_MODE_TUNE && capturing;
    lookup->draft.missed = lookup->draft.searches = mode == KILN_MODE_BACKGROUND;
    if (!lookup->draft.missed) record_miss(lookup); /* else the backlog does, many at a time */
    return adopt_nearest(lookup);
}

static kiln_status pursue(struct lookup *lookup, const struct frame *given,
                          const struct solution **solution) {
    const struct device_scope *scope = lookup->scope;
    const kiln_context *context = scope->context;
    kiln_mode mode = context->options.mode;
    bool capturing = false;
    KILN_TRY(scope->device->ops->capturing(scope->stream, &capturing));
    bool may_time = !capturing && !lookup->binding->empty;
    *solution = recall(lookup, !may_time);
    if (*solution) return KILN_OK;

    if (context->choice.kind == DEVICE_CPU && lookup->binding->config)
        return KILN_BAD_INPUT("the cpu device runs the reference, which has no configs");
    if (context->prebuilder && !lookup->binding->config && !lookup->binding->empty)
        find_stand_in(lookup);
    if (context->choice.kind == DEVICE_CPU)
        KILN_TRY(adopt(lookup, "", KILN_ORIGIN_REFERENCE));
    else if (lookup->binding->config)
        KILN_TRY(adopt_first_ranked(lookup, KILN_ORIGIN_FORCED));
    else if (mode == KILN_MODE_DEFAULT)
        KILN_TRY(adopt_first_ranked(lookup, KILN_ORIGIN_DEFAULT));
    else
        KILN_TRY(adopt_stored(lookup, &lookup->shape));

    if (!lookup->draft.config && mode == KILN_MODE_TUNE && may_time)
        return tune_once(lookup, given, solution);
    kiln_status status = lookup->draft.config ? KILN_OK : handle_miss(lookup, mode, capturing);
    if (status == KILN_ERROR_COMPILE && mode == KILN_MODE_BACKGROUND && may_time) {
        lookup->draft.missed = lookup->draft.searches = false; /* another config may compile */
        return tune_once(lookup, given, solution);
    }
    return status ? status : publish(lookup, solution);
}

kiln_status kiln_solve(const struct device_scope *scope, const struct binding *binding,
                       const struct frame *given, const struct solution **solution) {
    struct lookup lookup = {.scope = scope,
                            .binding = binding,
                            .shape = kiln_shape_key(scope->device, binding),
                            .draft.pins = binding->config ? binding->config : ""};
    kiln_status status = pursue(&lookup, given, solution);
    kiln_arena_free(&lookup.draft.arena);
    kiln_arena_free(&lookup.scratch);
    return status;
}

const char *kiln_origin_name(kiln_origin origin) {
    static const char *const names[] = {"default", "tuned",  "database", "shipped",
                                        "nearest", "forced", "reference"};
    return (size_t)origin < KILN_COUNT(names) ? names[origin] : "unknown";
}
