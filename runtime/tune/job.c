#include "runtime/tune/job.h"

#include "base/system.h"
#include "runtime/tune/candidates.h"
#include "runtime/tune/tuner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_SETBACKS = 3, LEAST_CONFIGS_PER_SLICE = 4 };

/* Each slice ends with finals, so it is longer where the program is waiting anyway. */
static const double SLICE_SECONDS = 0.25, HURRIED_SLICE_SECONDS = 1;
static const double RETRY_SECONDS = 0.25, LONGEST_RETRY_SECONDS = 120;

bool kiln_job_ready(const struct job *job) {
    return !job->prebuild.unbuilt && kiln_now() >= job->not_before;
}

bool kiln_job_patient(const struct job *job) { return job->setbacks < MOST_SETBACKS; }

void kiln_job_set_back(struct job *job) {
    job->setbacks++;
    job->not_before = kiln_now() + fmin(ldexp(RETRY_SECONDS, job->setbacks), LONGEST_RETRY_SECONDS);
}

static kiln_status order(const struct device_scope *scope, struct job *job,
                         const struct configs *wanted) {
    for (int i = 0; i < wanted->count; i++) {
        if (kiln_configs_find(&job->configs, wanted->items[i]) >= 0) continue;
        job->configs.items[job->configs.count++] = wanted->items[i];
        KILN_TRY(kiln_prebuild(scope->context->prebuilder, &job->prebuild, &job->binding,
                               PROGRAM_PLAN, wanted->items[i]));
    }
    return KILN_OK;
}

static kiln_status bind_job(const struct device_scope *scope, struct job *job) {
    if (job->ragged.problem) return KILN_OK;
    job->prebuild.target = &scope->device->target;
    KILN_TRY(kiln_bind(scope->context, job->problem, NULL, 0, 0, &job->arena, &job->binding));
    return kiln_bind(scope->context, job->binding.ragged, NULL, 0, 0, &job->arena, &job->ragged);
}

/* It takes two steps: one orders the binary, and the next finds it built. */
static kiln_status fetch_awaited(const struct device_scope *scope, struct job *job) {
    if (!job->ragged.problem) {
        KILN_TRY(bind_job(scope, job));
        return kiln_prebuild(scope->context->prebuilder, &job->prebuild, &job->binding,
                             PROGRAM_PLAN, job->awaited);
    }
    job->best.config = job->awaited;
    job->awaited = NULL;
    job->done = !job->searches;
    return KILN_OK;
}

/* ---- Other processes ------------------------------------------------------------------------- */

/* Whether the job has the lease, needs none, or has waited long enough for it. */
static bool take_lease(const struct device_scope *scope, struct job *job, enum lease_kind kind) {
    const kiln_context *context = scope->context;
    struct shape_key shape = kiln_shape_key(scope->device, &job->binding);
    struct job_lease *lease = &job->leases[kind];
    if (!lease->held) lease->descriptor = kiln_store_lease(context->store, &shape, kind, 0);
    lease->held = lease->descriptor >= 0;
    if (lease->descriptor != TUNEDB_LEASE_HELD) {
        lease->refused_since = 0;
        return true;
    }
    if (lease->refused_since == 0) lease->refused_since = kiln_now();
    return kiln_now() > lease->refused_since + KILN_LEASE_PATIENCE * context->options.tune_seconds;
}

static void release_lease(struct job_lease *lease) {
    if (lease->held) kiln_tunedb_release(lease->descriptor);
    lease->held = false;
}

/* A program that is waiting takes a key over from another's background, which may be idle. */
static bool may_step(const struct device_scope *scope, struct job *job, bool hurried) {
    bool own = take_lease(scope, job, LEASE_BACKGROUND) || job->begun;
    return (own || hurried) && take_lease(scope, job, LEASE_SEARCH);
}

/* Whoever stored a whole search's winner meanwhile has done this job. Of a search that was cut
 * short, it fetches the `verdicts` if they are wanted. */
static bool is_done_elsewhere(const struct device_scope *scope, struct job *job,
                              struct trials *verdicts) {
    struct shape_key shape = kiln_shape_key(scope->device, &job->binding);
    struct store *store = scope->context->store;
    struct winner stored = kiln_store_winner(store, STORE_USER, &shape, &job->arena);
    if (!stored.config || (job->outdated && strcmp(stored.fingerprint, job->outdated) == 0))
        return false;
    if (stored.effort == EFFORT_BRIEF) {
        if (verdicts) *verdicts = kiln_store_trials(store, &shape, &job->arena);
        return false;
    }
    job->best = stored;
    job->origin = KILN_ORIGIN_DATABASE;
    return job->done = true;
}

/* ---- Opening --------------------------------------------------------------------------------- */

/* On a thread of the prebuilder's, since a large space takes a tenth of a second. */
static kiln_status rank(void *user, struct generator *generator, struct store *store,
                        struct program *none) {
    struct job *job = user;
    struct configs ranked;
    KILN_TRY(kiln_generate_configs(generator, &job->binding, job->prebuild.target, &job->arena,
                                   &ranked));
    job->ranked = ranked;
    return KILN_OK;
}

static struct search_request request_for(const struct job *job, const struct loan *loan) {
    return (struct search_request){.effort =
                                       loan->goal == GOAL_QUICK ? EFFORT_QUICK : EFFORT_NORMAL,
                                   .first_pass = loan->goal != GOAL_NORMAL,
                                   .seconds = INFINITY,
                                   .replace = true,
                                   .verdicts = job->verdicts,
                                   .careful = true,
                                   .ranked = &job->ranked,
                                   .built = &job->configs,
                                   .patient = kiln_job_patient(job)};
}

static kiln_status open_job(const struct device_scope *scope, struct job *job,
                            const struct loan *loan, struct trials stored) {
    kiln_context *context = scope->context;
    struct candidates candidates;
    if (!job->begun) {
        job->begun = true;
        return kiln_prebuild_chosen(context->prebuilder, &job->prebuild, rank, job);
    }
    if (!job->ranked.count) KILN_TRY(rank(job, context->generator, NULL, NULL));

    /* Go on from the verdicts of a search that was cut short. */
    job->verdicts = (struct trials){stored.items, 0};
    for (int i = 0; i < stored.count; i++)
        if (!stored.items[i].rejection &&
            kiln_configs_find(&job->ranked, stored.items[i].config) >= 0)
            job->verdicts.items[job->verdicts.count++] = stored.items[i];
    struct search_request request = request_for(job, loan);
    KILN_TRY(kiln_candidates_open(scope, &job->binding, &request, &job->arena, &candidates));
    job->configs.items = kiln_arena_alloc(&job->arena, (size_t)job->ranked.count, sizeof(char *));
    if (!job->configs.items) return KILN_NO_MEMORY();

    job->open = true;
    const struct {
        const struct binding *binding;
        enum program_kind kind;
    } checks[] = {{&job->ragged, PROGRAM_SAMPLE},
                  {&job->ragged, PROGRAM_REFERENCE},
                  {&job->binding, PROGRAM_SAMPLE},
                  {&job->binding, PROGRAM_VALIDATE},
                  {&job->binding, PROGRAM_TALLY}};
    for (size_t i = 0; i < KILN_COUNT(checks); i++)
        KILN_TRY(kiln_prebuild(context->prebuilder, &job->prebuild, checks[i].binding,
                               checks[i].kind, NULL));
    return order(scope, job, &candidates.queue);
}

/* ---- A slice --------------------------------------------------------------------------------- */

struct slice {
    double deadline;
    int tried;
};

static bool has_time(void *user, int tried, int queued) {
    struct slice *slice = user;
    return slice->tried++ < LEAST_CONFIGS_PER_SLICE || kiln_now() < slice->deadline;
}

/* A slice that was disturbed or failed adds no timings, but what it proved wrong stays wrong. */
static void keep_only_faults(struct job *job, struct trials trials) {
    int count = 0;
    for (int i = 0; i < trials.count; i++)
        if (trials.items[i].wrong || i < job->verdicts.count)
            trials.items[count++] =
                trials.items[i].wrong ? trials.items[i] : job->verdicts.items[i];
    if (count) job->verdicts = (struct trials){trials.items, count};
}

static kiln_status search_a_slice(const struct device_scope *scope, struct job *job,
                                  const struct loan *loan) {
    struct slice slice = {kiln_now() + (loan->hurried ? HURRIED_SLICE_SECONDS : SLICE_SECONDS), 0};
    struct search_request request = request_for(job, loan);
    request.proceed = has_time, request.user = &slice;
    struct tuning tuning;
    kiln_status status = kiln_run_search(scope, loan->frame ? loan->binding : &job->binding,
                                         loan->frame, &request, &job->arena, &tuning);
    if (status == KILN_ERROR_DEVICE && !tuning.spoiled)
        status = KILN_ERROR_MISMATCH; /* the device is unharmed */
    if (tuning.disturbed) kiln_job_set_back(job);
    if (tuning.disturbed || status) {
        keep_only_faults(job, tuning.trials);
        return status;
    }
    job->verdicts = tuning.trials;
    job->setbacks = 0;
    qsort(job->verdicts.items, (size_t)job->verdicts.count, sizeof(struct trial),
          kiln_trials_quickest_first);
    job->best = tuning.winner;
    job->origin = KILN_ORIGIN_TUNED;
    job->done = !tuning.untried.count;
    job->paused = job->done && loan->goal == GOAL_FIRST_PASS;
    return order(scope, job, &tuning.untried);
}

kiln_status kiln_job_advance(const struct device_scope *scope, struct job *job,
                             const struct loan *loan) {
    if (job->done) return KILN_OK;
    if (job->awaited) return fetch_awaited(scope, job);
    KILN_TRY(bind_job(scope, job));
    struct trials stored = {0};
    kiln_status status = KILN_OK;
    bool allowed = may_step(scope, job, loan->hurried);
    bool finished = is_done_elsewhere(scope, job, job->begun && !job->open ? &stored : NULL);
    job->not_before = allowed ? 0 : kiln_now() + RETRY_SECONDS;
    if (allowed && !finished)
        status = job->open ? search_a_slice(scope, job, loan) : open_job(scope, job, loan, stored);
    if (!loan->hurried) kiln_job_rest(job);
    return status;
}

void kiln_job_rest(struct job *job) { release_lease(&job->leases[LEASE_SEARCH]); }

void kiln_job_close(struct job *job) {
    for (int kind = 0; kind < LEASE_KINDS; kind++) release_lease(&job->leases[kind]);
    kiln_prebuild_free(&job->prebuild);
    kiln_arena_free(&job->arena);
}
