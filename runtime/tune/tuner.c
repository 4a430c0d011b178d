/* The candidates are compiled in the background and taken in order. Each that the verifier
 * passes gets a few samples, which drop the clear losers. The finalists are then timed in
 * interleaved rounds, so that a drifting clock hurts all alike. */
#include "runtime/tune/tuner.h"

#include "base/summary.h"
#include "base/system.h"
#include "generator/compiler.h"
#include "runtime/launch/inspect.h"
#include "runtime/tune/batch.h"
#include "runtime/tune/candidates.h"
#include "runtime/tune/verify.h"

#include <math.h>
#include <string.h>

enum { SAMPLES = 3, ROUNDS = 5, FINALISTS = 4 };

static const double CLEAR_LOSS = 1.15, NEAR_TIE = 1.005;

/* Samples that scatter by more were disturbed. On an idle card, events alone scatter by 1 us. */
static const double STEADY_SPREAD = 0.1, STEADY_MICROSECONDS = 2;

/* Longer work reaches the card's power limit, at which its clock swings with nothing beside it. */
static const double THROTTLED_MICROSECONDS = 1000, THROTTLED_SPREAD = 0.25;

struct search {
    const struct device_scope *scope;
    const struct binding *binding;
    const struct search_request *request;
    double deadline;
    struct arena *arena;

    struct candidates candidates;
    struct batch *batch;
    struct verifier verifier;

    struct trials trials;
    struct configs untried;
    kiln_status first_failure;
    const char *shortage; /* the latest rejection for want of memory */
    bool cut_short, spoiled, disturbed;
};

#define EACH_TRIAL(each, search)                                                                   \
    for (struct trial * (each) = (search)->trials.items;                                           \
         (each) < (search)->trials.items + (search)->trials.count; (each)++)

int kiln_trials_quickest_first(const void *a, const void *b) {
    const struct trial *x = a, *y = b;
    if (x->finalist != y->finalist) return x->finalist ? -1 : 1;
    if (!x->rejection != !y->rejection) return x->rejection ? 1 : -1;
    return (x->microseconds > y->microseconds) - (x->microseconds < y->microseconds);
}

static struct trial *fastest(const struct search *search, bool finalist) {
    struct trial *best = NULL;
    EACH_TRIAL (trial, search) {
        if (!trial->rejection && trial->finalist == finalist &&
            (!best || trial->microseconds < best->microseconds))
            best = trial;
    }
    return best;
}

static bool is_offline(const struct search *search) {
    return search->request->effort != EFFORT_BRIEF;
}

static void begin(const struct search *search, enum activity activity, const char *config) {
    if (search->request->observer) search->request->observer->begin(activity, config);
}

static void announce(const struct search *search, const struct trial *trial) {
    if (search->request->observer) search->request->observer->verdict(trial);
}

static kiln_status load(struct search *search, const char *config, const struct program **program) {
    begin(search, ACTIVITY_COMPILING, config);
    KILN_TRY(kiln_batch_load(search->batch, config, program));
    begin(search, ACTIVITY_RUNNING, config);
    return KILN_OK;
}

/* A candidate's failure is its own, unless it has taken the process with it. */
static kiln_status reject(struct search *search, struct trial *trial, kiln_status status) {
    const struct device_scope *scope = search->scope;
    if (status == KILN_ERROR_MEMORY && search->request->patient) return status;
    const char *rejection = kiln_arena_text(search->arena, kiln_last_error());
    if (!rejection) return KILN_NO_MEMORY();
    *trial = (struct trial){.config = trial->config,
                            .rejection = rejection,
                            .error = isfinite(trial->error) ? trial->error : 0,
                            .wrong = status == KILN_ERROR_MISMATCH};
    announce(search, trial);
    if (status == KILN_ERROR_MEMORY) search->shortage = rejection;
    bool news = !search->first_failure && (status != KILN_ERROR_MEMORY || is_offline(search));
    if (!search->first_failure) search->first_failure = status;
    kiln_log(scope->context, news ? KILN_LOG_WARNING : KILN_LOG_INFO, "%s: rejected %s: %s",
             search->binding->key, trial->config, rejection);
    search->spoiled = scope->device->ops->synchronize(scope->stream) != KILN_OK ||
                      (search->request->observer && kiln_verifier_breached(&search->verifier));
    if (!search->spoiled) return KILN_OK;
    return KILN_FAIL(KILN_ERROR_DEVICE, "%s: the config %s faulted: %s", search->binding->key,
                     trial->config, rejection);
}

static kiln_status verify_again(struct search *search, struct trial *trial) {
    const struct program *program = NULL;
    if (trial->rejection) return KILN_OK;
    kiln_status status = load(search, trial->config, &program);
    if (!status) status = kiln_verify(&search->verifier, trial->config, program, &trial->error);
    return status ? reject(search, trial, status) : KILN_OK;
}

/* ---- Screening ------------------------------------------------------------------------------- */

static kiln_status examine(struct search *search, const struct program *program,
                           struct trial *trial) {
    double samples[SAMPLES];
    KILN_TRY(kiln_verify(&search->verifier, trial->config, program, &trial->error));
    KILN_TRY(kiln_harness_time(search->verifier.timed, program, samples, SAMPLES));
    struct summary summary = kiln_summarize(samples, SAMPLES);
    trial->microseconds = summary.median;
    trial->spread = summary.spread;
    search->scope->context->timed++;
    return KILN_OK;
}

static kiln_status try_config(struct search *search, const char *config) {
    const struct program *program = NULL;
    kiln_status status = load(search, config, &program);
    if (status == KILN_ERROR_UNAVAILABLE) return search->candidates.borrows ? KILN_OK : status;
    struct trial fresh = {.config = config};
    int upsets = search->verifier.upsets;
    if (!status) status = examine(search, program, &fresh);
    if (status) KILN_TRY(reject(search, &fresh, status));
    while (upsets != search->verifier.upsets) {
        upsets = search->verifier.upsets;
        EACH_TRIAL (trial, search) KILN_TRY(verify_again(search, trial));
        KILN_TRY(verify_again(search, &fresh));
    }
    if (!fresh.rejection) announce(search, &fresh);
    search->trials.items[search->trials.count++] = fresh;
    return KILN_OK;
}

/* Notes a config that a slice must leave to a later one. */
static void put_off(struct search *search, const char *config) {
    search->cut_short = true;
    if (search->request->built) search->untried.items[search->untried.count++] = config;
}

/* Where to climb is decided only once all that is queued has been tried. */
static bool queue_more(struct search *search) {
    return !search->untried.count && kiln_candidates_extend(&search->candidates, &search->trials);
}

static kiln_status screen(struct search *search) {
    const struct search_request *request = search->request;
    const struct configs *queue = &search->candidates.queue;
    for (int i = 0; i < queue->count || queue_more(search); i++) {
        if (request->built && kiln_configs_find(request->built, queue->items[i]) < 0) {
            put_off(search, queue->items[i]);
            continue;
        }
        /* What is compiling at the deadline has to be waited for anyway, and gets its chance. */
        bool optional = i >= search->candidates.essential && fastest(search, false);
        double late = optional ? kiln_now() - search->deadline : 0;
        bool skip = late > 0 && !kiln_batch_under_way(search->batch, queue->items[i]);
        search->cut_short |= skip || late > search->request->seconds;
        if (late > search->request->seconds) break;
        if (skip) continue;
        int done = request->verdicts.count + i, queued = request->verdicts.count + queue->count;
        if (request->proceed && !request->proceed(request->user, done, queued) && optional) {
            while (i < queue->count) put_off(search, queue->items[i++]);
            break;
        }
        kiln_log(search->scope->context, KILN_LOG_PROGRESS, "tuning %s: config %d of %d",
                 search->binding->op, done + 1, queued);
        if (late <= 0 && !search->request->careful)
            kiln_batch_foresee(search->batch, queue->items + i, queue->count - i);
        KILN_TRY(try_config(search, queue->items[i]));
    }
    return KILN_OK;
}

/* ---- The finals ------------------------------------------------------------------------------ */

/* A sole survivor is its own anchor, so at full size nothing has checked it. */
static kiln_status confirm_sole_survivor(struct search *search) {
    struct trial *survivor = fastest(search, false);
    const struct program *program = NULL;
    EACH_TRIAL (trial, search) {
        if (!trial->rejection && trial != survivor) return KILN_OK;
    }
    if (!survivor || search->verifier.overruled) return KILN_OK;
    kiln_status status = load(search, survivor->config, &program);
    if (!status) status = kiln_verifier_confirm(&search->verifier, survivor->config, program);
    return status ? reject(search, survivor, status) : KILN_OK;
}

/* A verdict that a slice has inherited may be on code that has changed since. */
static bool is_inherited(const struct search *search, const struct trial *trial) {
    return search->request->built && trial - search->trials.items < search->request->verdicts.count;
}

static bool is_steady(struct summary summary) {
    double usual = summary.median > THROTTLED_MICROSECONDS ? THROTTLED_SPREAD : STEADY_SPREAD;
    return (summary.spread - usual) * summary.median <= STEADY_MICROSECONDS;
}

/* Leaves no finalists if one of them fails. */
static kiln_status run_finals(struct search *search) {
    struct trial *finalists[FINALISTS];
    double samples[FINALISTS][ROUNDS * SAMPLES];
    int count = 0;
    while (count < FINALISTS) {
        struct trial *next = fastest(search, false);
        if (!next || (count && next->microseconds > CLEAR_LOSS * finalists[0]->microseconds)) break;
        if (is_inherited(search, next)) KILN_TRY(verify_again(search, next));
        if (next->rejection) continue;
        next->finalist = true;
        finalists[count++] = next;
    }
    for (int turn = 0; turn < ROUNDS * count; turn++) {
        const struct program *program = NULL;
        struct trial *trial = finalists[turn % count];
        double *own = samples[turn % count] + turn / count * SAMPLES;
        kiln_status status = load(search, trial->config, &program);
        if (!status) status = kiln_harness_time(search->verifier.timed, program, own, SAMPLES);
        if (!status) continue;
        for (int i = 0; i < count; i++) finalists[i]->finalist = false;
        return reject(search, trial, status);
    }
    for (int i = 0; i < count; i++) {
        struct summary summary = kiln_summarize(samples[i], ROUNDS * SAMPLES);
        finalists[i]->microseconds = summary.median;
        finalists[i]->spread = summary.spread;
        search->disturbed |= search->request->patient && !is_steady(summary) &&
                             !search->scope->device->target.simulated;
        announce(search, finalists[i]);
    }
    return KILN_OK;
}

/* A near tie goes to the earlier config, so that noise does not decide. */
static const struct trial *fastest_finalist(const struct search *search) {
    double enough = NEAR_TIE * fastest(search, true)->microseconds;
    const struct trial *trial = search->trials.items;
    while (!trial->finalist || trial->microseconds > enough) trial++;
    return trial;
}

static kiln_status describe(struct search *search, const struct trial *won, struct winner *winner) {
    const struct device *device = search->scope->device;
    const struct program *program = NULL;
    struct cost cost = {0};
    KILN_TRY(kiln_batch_load(search->batch, won->config, &program));
    if (is_offline(search) && !device->target.simulated)
        KILN_TRY(kiln_measure_cost(search->scope, search->binding,
                                   kiln_harness_frame(search->verifier.timed), &cost));
    const struct candidates *candidates = &search->candidates;
    const char *pins = search->binding->config;
    const struct search_request *request = search->request;
    bool unfinished = search->cut_short || (request->first_pass && request->effort > EFFORT_QUICK);
    *winner = (struct winner){
        .shape = kiln_shape_key(device, search->binding),
        .config = won->config,
        .fingerprint = kiln_arena_text(search->arena, kiln_fingerprint(program->source).hex),
        .binary =
            kiln_arena_text(search->arena, kiln_binary_key(program->source, &device->target).hex),
        .problem = pins ? kiln_arena_format(search->arena, "%s config=\"%s\"",
                                            search->binding->problem, pins)
                        : search->binding->problem,
        .target = kiln_arena_text(search->arena, kiln_spell_target(&device->target).text),
        .effort = unfinished ? EFFORT_BRIEF : request->effort,
        .microseconds = won->microseconds,
        .floor_microseconds = 1e6 * cost.seconds,
        .searched_scale = candidates->borrows ? candidates->borrowed_scale : search->binding->scale,
    };
    EACH_TRIAL (trial, search) {
        if (!pins && strcmp(trial->config, candidates->ranked.items[0]) == 0)
            winner->untuned_microseconds = trial->microseconds;
    }
    if (!winner->fingerprint || !winner->binary || !winner->problem || !winner->target)
        return KILN_NO_MEMORY();
    /* What a longer search found is no less thorough for having been found again. */
    const struct winner *before = &candidates->incumbent;
    if (before->config && before->effort > winner->effort &&
        strcmp(before->config, winner->config) == 0 &&
        strcmp(before->fingerprint, winner->fingerprint) == 0 &&
        strcmp(before->problem, winner->problem) == 0)
        winner->effort = before->effort;
    return KILN_OK;
}

/* Binaries go first, so that whoever finds the winner finds its binary. That one is the newest. */
static kiln_status record(struct search *search, struct tuning *tuning) {
    kiln_context *context = search->scope->context;
    const struct trial *won = fastest_finalist(search);
    begin(search, ACTIVITY_OWN, NULL);
    KILN_TRY(describe(search, won, &tuning->winner));
    if (is_offline(search))
        kiln_batch_store(search->batch, won->config); /* for the other buckets */
    EACH_TRIAL (trial, search) {
        if (trial->finalist && trial != won) kiln_batch_keep(search->batch, trial->config);
    }
    kiln_batch_keep(search->batch, won->config);
    const struct winner *before = &search->candidates.incumbent;
    if (search->binding->config && kiln_candidates_bars_incumbent(&search->candidates) &&
        before->microseconds < won->microseconds)
        kiln_log(context, KILN_LOG_WARNING,
                 "%s: %s (%.1f us) takes the place of %s (%.1f us), which config= rules out",
                 search->binding->key, won->config, won->microseconds, before->config,
                 before->microseconds);
    tuning->stored = kiln_store_put_winner(context->store, &tuning->winner, &search->trials,
                                           search->request->replace);
    const struct winner *winner = &tuning->winner;
    if (is_offline(search) && winner->effort == EFFORT_BRIEF) {
        /* The mark by which KILN_MISSES and KILN_STALE come back to it. */
        struct miss miss = {winner->shape.key, winner->shape.device, winner->problem, 1};
        kiln_store_put_misses(context->store, &miss, 1);
    }
    kiln_log(context, KILN_LOG_INFO, "%s: %s won among %d configs, at %.1f us",
             search->binding->key, won->config, search->trials.count, won->microseconds);
    return KILN_OK;
}

/* ---- The whole ------------------------------------------------------------------------------- */

static kiln_status start_batch(struct search *search) {
    const struct candidates *candidates = &search->candidates;
    KILN_TRY(kiln_batch_start(search->scope, search->binding,
                              candidates->borrows ? 0 : search->deadline, &search->batch));
    if (!search->request->careful)
        kiln_batch_foresee(search->batch, candidates->queue.items, candidates->queue.count);
    return KILN_OK;
}

/* A slice's verdicts were timed at another clock, or on other inputs. They are scaled by how long
 * the fastest takes now. */
static kiln_status rescale(struct search *search) {
    struct trial *leader = fastest(search, false);
    const struct program *program = NULL;
    if (!leader || !(leader->microseconds > 0)) return KILN_OK;
    struct trial now = *leader;
    kiln_status status = load(search, leader->config, &program);
    if (!status) status = examine(search, program, &now);
    if (status) return reject(search, leader, status);
    double factor = now.microseconds / leader->microseconds;
    EACH_TRIAL (trial, search) trial->microseconds *= factor;
    return KILN_OK;
}

/* Earlier verdicts stand. The first config that passed is the anchor again. */
static kiln_status take_over(struct search *search) {
    const struct trials *verdicts = &search->request->verdicts;
    search->trials.items = kiln_arena_alloc(search->arena, (size_t)search->candidates.ranked.count,
                                            sizeof(struct trial));
    search->untried.items =
        kiln_arena_alloc(search->arena, (size_t)search->candidates.ranked.count, sizeof(char *));
    if (!search->trials.items || !search->untried.items) return KILN_NO_MEMORY();
    for (int i = 0; i < verdicts->count; i++) {
        search->trials.items[search->trials.count] = verdicts->items[i];
        search->trials.items[search->trials.count++].finalist = false;
        if (verdicts->items[i].rejection) search->first_failure = KILN_ERROR_MISMATCH;
    }
    EACH_TRIAL (trial, search) {
        if (!search->verifier.anchor) KILN_TRY(verify_again(search, trial));
    }
    return search->request->built ? rescale(search) : KILN_OK;
}

/* The binaries that were to be borrowed are gone, or are no good here. */
static kiln_status start_afresh(struct search *search) {
    kiln_batch_end(search->batch);
    search->batch = NULL;
    search->candidates.borrows = search->verifier.overruled = false;
    search->verifier.anchor = NULL;
    search->trials.count = 0;
    return start_batch(search);
}

static kiln_status conduct(struct search *search, const struct frame *given,
                           struct tuning *tuning) {
    KILN_TRY(kiln_candidates_open(search->scope, search->binding, search->request, search->arena,
                                  &search->candidates));
    KILN_TRY(start_batch(search));
    KILN_TRY(kiln_verifier_open(search->scope, search->binding, given, search->request->observer,
                                search->arena, &search->verifier));
    KILN_TRY(take_over(search));
    KILN_TRY(screen(search));
    if (search->candidates.borrows && !fastest(search, false)) {
        KILN_TRY(start_afresh(search));
        KILN_TRY(screen(search));
    }
    if (is_offline(search) && !search->untried.count) KILN_TRY(confirm_sole_survivor(search));
    while (!fastest(search, true) && fastest(search, false)) KILN_TRY(run_finals(search));
    tuning->untried = search->untried;
    tuning->disturbed = search->disturbed;
    if (search->disturbed) return KILN_OK;
    if (fastest(search, true)) return record(search, tuning);
    /* If memory was short and nothing passed, the configs are not to blame. */
    if (search->shortage && search->request->built)
        return KILN_FAIL(KILN_ERROR_MEMORY, "%s", search->shortage);
    if (search->untried.count) return KILN_OK;
    return KILN_FAIL(search->first_failure, "%s: all %d configs failed. The first, %s: %s",
                     search->binding->key, search->trials.count, search->trials.items[0].config,
                     search->trials.items[0].rejection);
}

kiln_status kiln_run_search(const struct device_scope *scope, const struct binding *binding,
                            const struct frame *given, const struct search_request *request,
                            struct arena *arena, struct tuning *tuning) {
    struct search search = {.scope = scope,
                            .binding = binding,
                            .request = request,
                            .deadline = kiln_now() + request->seconds,
                            .arena = arena};
    *tuning = (struct tuning){0};
    kiln_status status = conduct(&search, given, tuning);
    tuning->trials = search.trials;
    tuning->spoiled = search.spoiled;
    begin(&search, ACTIVITY_OWN, NULL);
    kiln_verifier_close(&search.verifier);
    kiln_batch_end(search.batch);
    return status;
}
