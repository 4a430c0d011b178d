/* Candidates are compiled in the background and taken in order. Each must match the reference on a
 * small ragged sample, and at full size, where the reference is slow, the first such candidate.
 * Then a few samples drop the clear losers, and the finalists are timed in interleaved rounds, so
 * that a drifting clock hurts all alike. */
#include "runtime/tuner.h"

#include "base/digest.h"
#include "base/system.h"
#include "runtime/loader.h"
#include "runtime/workbench.h"

#include <math.h>
#include <string.h>

enum { SAMPLES = 3, ROUNDS = 5, FINALISTS = 4, NEIGHBOURING_BUCKETS = 2 };

static const double CLEAR_LOSS = 1.15, NEAR_TIE = 1.005;

struct search {
    const struct visit *visit;
    const struct binding *binding;
    const struct effort *effort;
    double deadline;
    struct arena *arena;

    struct configs candidates;
    const char *untuned;
    bool may_compile;
    double borrowed_scale; /* if not, the bucket whose search compiled the candidates */
    struct batch *batch;

    struct binding ragged_binding;
    struct workbench *ragged, *full;
    const struct program *anchor; /* whose outputs `full` expects, until the reference has a say */
    bool arbitrated;

    struct trials trials;
    int *candidate_of; /* by trial */
    kiln_status first_failure;
};

static void nominate(struct search *search, const char *config) {
    for (int i = 0; i < search->candidates.count; i++)
        if (strcmp(search->candidates.items[i], config) == 0) return;
    search->candidates.items[search->candidates.count++] = config;
}

static const char *among(const struct configs *configs, const char *config) {
    for (int i = 0; i < configs->count; i++)
        if (strcmp(configs->items[i], config) == 0) return configs->items[i];
    return NULL;
}

/* The default, then the finalists of related keys, then the rest of the ranking. */
static kiln_status choose_candidates(struct search *search) {
    struct device *device = search->visit->device;
    struct shape_key shape = kiln_shape_key(device, search->binding);
    struct configs ranked;
    struct relative relatives[STORE_RELATIVES];
    KILN_TRY(kiln_generate_configs(device->context->generator, search->binding, &device->target,
                                   search->arena, &ranked));
    int related = kiln_store_relatives(device->context->store, &shape, search->arena, relatives);

    size_t most = (size_t)ranked.count;
    search->candidates.items = kiln_arena_alloc(search->arena, most, sizeof(char *));
    search->trials.items = kiln_arena_alloc(search->arena, most, sizeof(struct trial));
    search->candidate_of = kiln_arena_alloc(search->arena, most, sizeof(int));
    if (!search->candidates.items || !search->trials.items || !search->candidate_of)
        return KILN_NO_MEMORY();

    nominate(search, search->untuned = ranked.items[0]);
    for (const struct relative *r = relatives; r < relatives + related; r++) {
        if (among(&ranked, r->winner.config)) nominate(search, r->winner.config);
        for (int i = 0; r == relatives && i < r->finalists.count; i++)
            if (among(&ranked, r->finalists.items[i].config))
                nominate(search, r->finalists.items[i].config);
    }
    for (int i = 0; i < ranked.count && i < search->effort->candidates; i++)
        nominate(search, ranked.items[i]);
    /* Binaries that were chosen for a nearby bucket will do. The distance counts from where they
     * were chosen, or a tiny first call would be handed on to every size. */
    search->may_compile = true;
    for (const struct relative *r = relatives; r < relatives + related && !search->effort->offline;
         r++) {
        if (strcmp(r->winner.shape.device, shape.device) != 0 ||
            fabs(r->winner.searched_scale - shape.scale) > NEIGHBOURING_BUCKETS)
            continue;
        search->may_compile = false;
        search->borrowed_scale = r->winner.searched_scale;
        break;
    }
    return KILN_OK;
}

static kiln_status open_workbenches(struct search *search, const struct frame *given) {
    KILN_TRY(kiln_bind(search->visit->device->context, search->binding->ragged, NULL, 0, 0,
                       search->arena, &search->ragged_binding));
    KILN_TRY(
        kiln_workbench_open(search->visit, &search->ragged_binding, NULL, true, &search->ragged));
    KILN_TRY(kiln_workbench_expect(search->ragged, NULL));
    return kiln_workbench_open(search->visit, search->binding, given, true, &search->full);
}

static struct trial *fastest(const struct trials *trials, bool finalist) {
    struct trial *best = NULL;
    for (struct trial *trial = trials->items; trial < trials->items + trials->count; trial++)
        if (!trial->rejection && trial->finalist == finalist &&
            (!best || trial->microseconds < best->microseconds))
            best = trial;
    return best;
}

/* A candidate's failure is its own, unless it has taken the device with it. */
static kiln_status reject(struct search *search, struct trial *trial, kiln_status status) {
    const struct visit *visit = search->visit;
    trial->rejection = kiln_arena_format(search->arena, "%s", kiln_last_error());
    if (!trial->rejection) return KILN_NO_MEMORY();
    bool news = !search->first_failure && status != KILN_ERROR_MEMORY;
    if (!search->first_failure) search->first_failure = status;
    if (visit->device->ops->synchronize(visit->stream) != KILN_OK)
        return KILN_FAIL(KILN_ERROR_DEVICE, "%s: the config %s faulted: %s", search->binding->key,
                         trial->config, trial->rejection);
    kiln_log(visit->device->context, news ? KILN_LOG_WARNING : KILN_LOG_INFO, "%s: rejected %s: %s",
             search->binding->key, trial->config, trial->rejection);
    return KILN_OK;
}

/* A candidate disagrees with the anchor at full size. If the reference sides with the candidate, it
 * takes the anchor's place, and all that agreed with the anchor must face it too. If it does not,
 * the anchor stays: on some inputs no kernel is within tolerance, and they still deserve an answer.
 */
static kiln_status arbitrate(struct search *search, const struct program *program) {
    double error = 0;
    KILN_TRY(kiln_workbench_expect(search->full, NULL));
    kiln_status verdict = kiln_workbench_check(search->full, program, &error);
    if (verdict) {
        KILN_TRY(kiln_workbench_expect(search->full, search->anchor));
        return verdict;
    }
    search->arbitrated = true;
    for (int t = 0; t < search->trials.count - 1; t++) {
        struct trial *trial = &search->trials.items[t];
        if (trial->rejection) continue;
        kiln_status status = kiln_batch_load(search->batch, search->candidate_of[t], &program);
        if (!status) status = kiln_workbench_check(search->full, program, &error);
        if (status) KILN_TRY(reject(search, trial, status));
    }
    return KILN_OK;
}

/* The others could share a hole in the anchor's outputs, so only the reference can excuse one. */
static kiln_status set_anchor(struct search *search, const struct program *program) {
    double holes = 0, excused = 0;
    KILN_TRY(kiln_workbench_expect(search->full, program));
    KILN_TRY(kiln_workbench_unwritten(search->full, &holes));
    if (holes > 0) {
        KILN_TRY(kiln_workbench_expect(search->full, NULL));
        KILN_TRY(kiln_workbench_unwritten(search->full, &excused));
        if (holes > excused)
            return KILN_FAIL(KILN_ERROR_MISMATCH, "it left %.0f elements unwritten",
                             holes - excused);
        KILN_TRY(kiln_workbench_expect(search->full, program));
    }
    search->anchor = program;
    return KILN_OK;
}

static kiln_status check_at_full_size(struct search *search, const struct program *program) {
    if (!search->anchor) return set_anchor(search, program);
    double error = 0;
    kiln_status status = kiln_workbench_check(search->full, program, &error);
    return status == KILN_ERROR_MISMATCH && !search->arbitrated ? arbitrate(search, program)
                                                                : status;
}

static kiln_status examine(struct search *search, const struct program *program,
                           struct trial *trial) {
    double samples[SAMPLES];
    KILN_TRY(kiln_workbench_check(search->ragged, program, &trial->error));
    KILN_TRY(check_at_full_size(search, program));
    KILN_TRY(kiln_workbench_time(search->full, program, samples, SAMPLES));
    struct summary summary = kiln_summarize(samples, SAMPLES);
    trial->microseconds = summary.median;
    trial->spread = summary.spread;
    search->visit->device->context->timed++;
    return KILN_OK;
}

static kiln_status screen(struct search *search) {
    for (int i = 0; i < search->candidates.count; i++) {
        /* What is compiling at the deadline has to be waited for anyway, and gets its chance. */
        double late = fastest(&search->trials, false) ? kiln_now() - search->deadline : 0;
        if (late > search->effort->seconds) break;
        if (late > 0 && !kiln_batch_under_way(search->batch, i)) continue;
        kiln_log(search->visit->device->context, KILN_LOG_PROGRESS, "tuning %s: config %d of %d",
                 search->binding->op, i + 1, search->candidates.count);
        const struct program *program = NULL;
        kiln_status status = kiln_batch_load(search->batch, i, &program);
        if (status == KILN_ERROR_UNAVAILABLE && !search->may_compile) continue;
        if (status == KILN_ERROR_UNAVAILABLE) return status;
        search->candidate_of[search->trials.count] = i;
        struct trial *trial = &search->trials.items[search->trials.count++];
        *trial = (struct trial){.config = search->candidates.items[i]};
        if (!status) status = examine(search, program, trial);
        if (status) KILN_TRY(reject(search, trial, status));
    }
    return KILN_OK;
}

static kiln_status run_finals(struct search *search, const struct trial **winner) {
    struct trial *finalists[FINALISTS];
    const struct program *programs[FINALISTS];
    double samples[FINALISTS][ROUNDS][SAMPLES];
    int count = 0;
    while (count < FINALISTS) {
        struct trial *next = fastest(&search->trials, false);
        if (!next || (count && next->microseconds > CLEAR_LOSS * finalists[0]->microseconds)) break;
        int candidate = search->candidate_of[next - search->trials.items];
        KILN_TRY(kiln_batch_load(search->batch, candidate, &programs[count]));
        kiln_batch_keep(search->batch, candidate);
        next->finalist = true;
        finalists[count++] = next;
    }
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < count; i++)
            KILN_TRY(kiln_workbench_time(search->full, programs[i], samples[i][round], SAMPLES));
    for (int i = 0; i < count; i++) {
        double all[ROUNDS * SAMPLES];
        struct summary summary =
            kiln_summarize(memcpy(all, samples[i], sizeof all), KILN_COUNT(all));
        finalists[i]->microseconds = summary.median;
        finalists[i]->spread = summary.spread;
    }
    /* A near tie goes to the earlier config, so that noise does not decide. */
    double enough = NEAR_TIE * fastest(&search->trials, true)->microseconds;
    *winner = search->trials.items;
    while (!(*winner)->finalist || (*winner)->microseconds > enough) ++*winner;
    return KILN_OK;
}

static kiln_status record(struct search *search, struct tuning *tuning) {
    struct device *device = search->visit->device;
    const struct program *program = NULL;
    KILN_TRY(kiln_batch_load(
        search->batch, search->candidate_of[tuning->winner - search->trials.items], &program));
    struct digest fingerprint = kiln_digest(program->source, strlen(program->source));
    struct winner winner = {.shape = kiln_shape_key(device, search->binding),
                            .config = tuning->winner->config,
                            .fingerprint = fingerprint.hex,
                            .searched_scale = search->may_compile ? search->binding->scale
                                                                  : search->borrowed_scale,
                            .microseconds = tuning->winner->microseconds};
    tuning->trials = search->trials;
    if (search->trials.items[0].config == search->untuned && !search->trials.items[0].rejection)
        tuning->untuned = search->trials.items;
    tuning->stored = kiln_store_put_winner(device->context->store, &winner, &search->trials,
                                           search->effort->offline);
    kiln_log(device->context, KILN_LOG_INFO, "%s: %s won among %d configs, at %.1f us",
             search->binding->key, winner.config, search->trials.count, winner.microseconds);
    return KILN_OK;
}

static kiln_status start_batch(struct search *search) {
    kiln_batch_end(search->batch);
    search->batch = NULL;
    search->trials.count = 0;
    search->anchor = NULL;
    search->arbitrated = false;
    search->first_failure = KILN_OK;
    return kiln_batch_start(search->visit, search->binding, &search->candidates,
                            search->may_compile ? search->deadline : 0, &search->batch);
}

static kiln_status conduct(struct search *search, const struct frame *given,
                           struct tuning *tuning) {
    KILN_TRY(choose_candidates(search));
    KILN_TRY(start_batch(search));
    KILN_TRY(open_workbenches(search, given));
    KILN_TRY(screen(search));
    if (!fastest(&search->trials, false) &&
        !search->may_compile) { /* the binaries were not there */
        search->may_compile = true;
        KILN_TRY(start_batch(search));
        KILN_TRY(screen(search));
    }
    if (!fastest(&search->trials, false))
        return KILN_FAIL(search->first_failure, "%s: all %d configs failed. The first, %s: %s",
                         search->binding->key, search->trials.count, search->trials.items[0].config,
                         search->trials.items[0].rejection);
    KILN_TRY(run_finals(search, &tuning->winner));
    return record(search, tuning);
}

kiln_status kiln_tune(const struct visit *visit, const struct binding *binding,
                      const struct frame *given, const struct effort *effort, struct arena *arena,
                      struct tuning *tuning) {
    struct search search = {.visit = visit,
                            .binding = binding,
                            .effort = effort,
                            .deadline = kiln_now() + effort->seconds,
                            .arena = arena};
    *tuning = (struct tuning){0};
    kiln_status status = conduct(&search, given, tuning);
    kiln_workbench_close(search.full);
    kiln_workbench_close(search.ragged);
    kiln_batch_end(search.batch);
    return status;
}
