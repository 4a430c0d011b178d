/* A key's search is the offline one, cut into slices. Its candidates are compiled in the
 * background, and a later call of the program's lends its thread, stream and allocator to check and
 * time them, and if it has that key its inputs too. So nothing runs beside that stream's work, and
 * between slices tuning holds no device memory.
 *
 * Every key gets a short first pass before any gets the rest of its search.
 *
 * Each slice stores its best so far with all verdicts, and that config serves from then on. Another
 * process can go on from there. A job leases its key, so ranks divide the keys among them.
 */
#include "runtime/backlog.h"

#include "base/system.h"
#include "runtime/launch/store.h"
#include "runtime/tune/job.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MOST_OPEN_JOBS = 16, /* enough to keep the cores busy */
    PAUSE_PER_SLICE = 7, /* so slices take at most an eighth of the time */
    NEAR_BUCKETS = 1,
    LED_DISCOUNT = 8, /* so much less is to be gained where a neighbour's winner serves */
    POLL_MICROSECONDS = 10000,
    MISSES_PER_WRITE = 128
};

/* How long a slice that is due waits for a call with its own key. */
static const double GRACE_SECONDS = 0.5;

/* A pending solution, and its search. */
struct backlog_entry {
    struct solution *solution; /* the first; later ones follow from it */
    struct job job;
    double leader_distance; /* in buckets, to the key whose winner it has taken over, or 0 */
    bool passed;            /* its first pass is over */
    struct backlog_entry *next;
};

/* Of the solutions from `newest` on that are not yet taken in. A write waits for the disk, so it
 * takes many. */
static void record_misses(const kiln_context *context, const struct device *device,
                          const struct solution *newest) {
    struct miss misses[MISSES_PER_WRITE];
    int count = 0;
    for (const struct solution *each = newest; each != device->taken_in; each = each->next) {
        if (each->missed)
            misses[count++] = (struct miss){each->key, device->model, each->problem, 1};
        if (count == MISSES_PER_WRITE || (count && each->next == device->taken_in))
            kiln_store_put_misses(context->store, misses, count), count = 0;
    }
}

static void drop(struct backlog_entry **link) {
    struct backlog_entry *entry = *link;
    *link = entry->next;
    kiln_job_close(&entry->job);
    free(entry);
}

static struct job job_for(const struct solution *solution) {
    return (struct job){.problem = solution->problem,
                        .awaited = solution->awaited,
                        .origin = solution->awaited_origin,
                        .searches = solution->searches,
                        .outdated = solution->outdated};
}

/* The job lets go of its leases and its binaries, and will go on from the stored verdicts. */
static void set_aside(struct backlog_entry *entry) {
    struct job later = job_for(entry->solution);
    later.awaited = NULL;
    later.setbacks = entry->job.setbacks;
    later.not_before = entry->job.not_before;
    kiln_job_close(&entry->job);
    entry->job = later;
}

/* Makes an entry for each new solution that is pending, oldest first. */
static kiln_status take_in(const struct device_scope *scope) {
    struct device *device = scope->device;
    struct backlog_entry **end = &device->backlog;
    while (*end) end = &(*end)->next;
    pthread_mutex_lock(&scope->context->lock);
    struct solution *newest = device->solutions;
    pthread_mutex_unlock(&scope->context->lock);
    for (struct solution *each = newest; each != device->taken_in; each = each->next) {
        if (!kiln_solution_pending(each)) continue;
        struct backlog_entry *entry = calloc(1, sizeof *entry);
        while (!entry && *end) drop(end);
        if (!entry) return KILN_NO_MEMORY();
        *entry = (struct backlog_entry){each, job_for(each), .next = *end};
        *end = entry;
    }
    record_misses(scope->context, device, newest);
    device->taken_in = newest;
    return KILN_OK;
}

/* ---- The order of the keys ------------------------------------------------------------------- */

/* How much of the program's time a search might save, in no unit. */
static double promise(const struct backlog_entry *entry) {
    double traffic = (1 + (double)entry->solution->calls) * entry->solution->bytes;
    return entry->leader_distance > 0 ? traffic / LED_DISCOUNT : traffic;
}

static bool goes_before(const struct backlog_entry *entry, const struct backlog_entry *other) {
    return entry->passed != other->passed ? other->passed : promise(entry) > promise(other);
}

/* Such a key waits, since it can then start from the other's binaries and winner. */
static bool has_begun_sibling(const struct device *device, const struct backlog_entry *entry) {
    const struct backlog_entry *other = device->backlog;
    while (other &&
           !(other->job.begun && !strcmp(other->solution->family, entry->solution->family)))
        other = other->next;
    return other;
}

/* The link to the job that is to go on now, or NULL: one that is about to order binaries, else one
 * that is ready for a slice, else the most promising new one. While the program waits, new jobs
 * come before slices, so that the compilers have work for as long as a slice takes. */
static struct backlog_entry **next_to_go(struct device *device, bool hurried) {
    struct backlog_entry **open = NULL, **best = NULL;
    int begun = 0;
    for (struct backlog_entry **link = &device->backlog; *link; link = &(*link)->next) {
        const struct job *job = &(*link)->job;
        begun += job->begun;
        if (!kiln_job_ready(job)) continue;
        if (job->open)
            open = open ? open : link;
        else if (job->begun || job->awaited)
            return link;
        else if ((!best || goes_before(*link, *best)) && !has_begun_sibling(device, *link))
            best = link;
    }
    if (begun >= MOST_OPEN_JOBS) return open;
    return open && (!hurried || !best) ? open : best;
}

/* The link to a solution's job, if that can go on now. */
static struct backlog_entry **ready_job_of(struct device *device, const struct solution *solution) {
    struct backlog_entry **link = &device->backlog;
    while (*link && (*link)->solution != solution) link = &(*link)->next;
    return *link && kiln_job_ready(&(*link)->job) ? link : NULL;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

/* Until their turn comes, the buckets nearby do better with a new winner than with their guess. */
static void lead(const struct device_scope *scope, const struct solution *leader) {
    for (struct backlog_entry *entry = scope->device->backlog; entry; entry = entry->next) {
        const struct solution *other = entry->solution;
        double distance = fabs(other->scale - leader->scale);
        if (!other->missed || entry->passed || entry->job.begun || entry->job.best.config ||
            entry->job.awaited || distance > NEAR_BUCKETS ||
            (entry->leader_distance > 0 && entry->leader_distance <= distance) ||
            strcmp(other->family, leader->family) != 0)
            continue;
        if (kiln_solution_follow(scope, other, kiln_solution_latest(leader)))
            entry->leader_distance = distance;
    }
}

/* An empty call has the key of the least bucket, but nothing to time. */
static bool can_lend_inputs(const struct call *call) {
    const struct binding *binding = call->binding;
    bool empty = binding->empty;
    for (int v = 0; call->frame && v < binding->variable_count; v++)
        empty |=
            binding->variables[v].kind == VARIABLE_DIMENSION && !call->frame->values[v].integer;
    return !empty;
}

/* Puts to use what a step has found, which may be objections even if it has failed. */
static kiln_status take_results(const struct device_scope *scope, struct backlog_entry *entry,
                                kiln_status status) {
    const struct job *job = &entry->job;
    for (int i = 0; i < job->verdicts.count; i++)
        if (job->verdicts.items[i].wrong)
            KILN_TRY(kiln_solution_condemn(scope, entry->solution, &job->verdicts.items[i]));
    if (status || !job->best.config) return status;
    KILN_TRY(kiln_solution_improve(scope, &job->binding, entry->solution, &job->best, job->origin));
    if (job->done && !entry->solution->held) lead(scope, entry->solution);
    return KILN_OK;
}

/* A job that lacks memory stays, but if that lasts it makes way for the others. After any other
 * failure, its key keeps what it has. */
static kiln_status advance(const struct device_scope *scope, struct backlog_entry **link,
                           const struct call *call, struct loan loan) {
    struct job *job = &(*link)->job;
    struct device_scope supplied = *scope;
    if (call && call->solution == (*link)->solution && can_lend_inputs(call))
        loan.binding = call->binding, loan.frame = call->frame;
    supplied.prebuilt = job->prebuild.programs;
    kiln_status status = take_results(&supplied, *link, kiln_job_advance(&supplied, job, &loan));
    if (status == KILN_ERROR_MEMORY) {
        bool lasting = !kiln_job_patient(job);
        kiln_job_set_back(job);
        if (lasting && job->open && !job->done && !job->prebuild.unbuilt) set_aside(*link);
        return status;
    }
    if (status) {
        kiln_log(scope->context, KILN_LOG_WARNING, "%s was not tuned: %s", (*link)->solution->key,
                 kiln_last_error());
        job->done = true;
        job->best.config = NULL;
    }
    if (!job->done || job->prebuild.unbuilt) return status;
    if (job->paused && job->best.config) {
        set_aside(*link);
        (*link)->passed = true;
    } else {
        drop(link);
    }
    return status;
}

/* Asks the calls of the keys that are ready for a slice to lend one before it is due, or no more.
 */
static void invite(struct device *device, bool inviting) {
    device->inviting = inviting;
    for (struct backlog_entry *entry = device->backlog; entry; entry = entry->next)
        entry->solution->invited = inviting && entry->job.open && kiln_job_ready(&entry->job);
}

/* With the tuning lock held. */
static kiln_status lend_a_slice(const struct device_scope *scope, const struct call *call) {
    struct device *device = scope->device;
    double began = kiln_now(), due = device->tuning_due;
    kiln_status status = take_in(scope);
    struct backlog_entry **link = ready_job_of(device, call->solution);
    if (!link || !(*link)->job.open) link = next_to_go(device, /*hurried=*/false);
    bool lacks_inputs = link && (*link)->job.open && (*link)->solution != call->solution;
    invite(device, lacks_inputs && !device->inviting);
    double pause = device->inviting ? GRACE_SECONDS : 1e-6 * POLL_MICROSECONDS;
    if (link && !device->inviting) {
        struct loan loan = {.goal = (*link)->passed ? GOAL_NORMAL : GOAL_FIRST_PASS};
        status = advance(scope, link, call, loan);
        pause = PAUSE_PER_SLICE * (kiln_now() - began);
    }
    /* If a miss has set another time meanwhile, that stands. */
    atomic_compare_exchange_strong(&device->tuning_due, &due,
                                   device->backlog || status ? kiln_now() + pause : 0);
    return status == KILN_ERROR_DEVICE ? status : KILN_OK;
}

kiln_status kiln_backlog_attend(const struct device_scope *scope, const struct call *call) {
    bool capturing = false;
    atomic_fetch_add_explicit(&((struct solution *)call->solution)->calls, 1, memory_order_relaxed);
    if (!call->solution->invited && kiln_now() < scope->device->tuning_due) return KILN_OK;
    KILN_TRY(scope->device->ops->capturing(scope->stream, &capturing));
    if (capturing || pthread_mutex_trylock(&scope->context->tuning) != 0) return KILN_OK;
    kiln_status status = lend_a_slice(scope, call);
    pthread_mutex_unlock(&scope->context->tuning);
    return status;
}

/* ---- Waiting --------------------------------------------------------------------------------- */

static int count_entries(const struct device *device, const struct solution *only) {
    int count = 0;
    for (const struct backlog_entry *entry = device->backlog; entry; entry = entry->next)
        count += !only || entry->solution == only;
    return count;
}

static void move_entry(struct backlog_entry **link, struct backlog_entry **list) {
    struct backlog_entry *entry = *link;
    *link = entry->next;
    entry->next = *list;
    *list = entry;
}

/* With the tuning lock held. It goes on past a key that fails, unless all would. Those that keep
 * lacking memory are moved to `starved`, and it fails for them at the end. */
static kiln_status work_off(const struct device_scope *scope, const struct call *call,
                            const kiln_tune_options *options, struct backlog_entry **starved) {
    char shortage[KILN_MESSAGE_SIZE] = "";
    double deadline = options->seconds > 0 ? kiln_now() + options->seconds : INFINITY;
    struct device *device = scope->device;
    const struct solution *only = call ? call->solution : NULL;
    struct loan loan = {options->effort == KILN_EFFORT_QUICK ? GOAL_QUICK : GOAL_NORMAL,
                        .hurried = true};
    KILN_TRY(take_in(scope));
    for (struct backlog_entry *entry = device->backlog; entry; entry = entry->next)
        if (!only || entry->solution == only) entry->job.not_before = 0;
    kiln_progress progress = {.keys = count_entries(device, only)};
    for (int left; (left = count_entries(device, only)) > 0;) {
        struct backlog_entry **link =
            only ? ready_job_of(device, only) : next_to_go(device, /*hurried=*/true);
        const struct job *job = &(link ? *link : device->backlog)->job;
        progress = (kiln_progress){job->problem, progress.keys - left, progress.keys,
                                   job->verdicts.count, job->configs.count};
        if (options->progress && options->progress(options->progress_user, &progress)) break;
        if (kiln_now() >= deadline) break;
        if (kiln_prebuilder_stopped(scope->context->prebuilder))
            return KILN_FAIL(KILN_ERROR_UNAVAILABLE,
                             "tuning has stopped, since this process is ending or was forked");
        bool patient = link && kiln_job_patient(job);
        kiln_status status = link ? advance(scope, link, call, loan) : KILN_OK;
        if (status == KILN_ERROR_DEVICE) return status;
        if (status == KILN_ERROR_MEMORY && !patient) {
            snprintf(shortage, sizeof shortage, "%s", kiln_last_error());
            move_entry(link, starved);
        }
        if (!link) usleep(POLL_MICROSECONDS);
    }
    return *starved ? KILN_FAIL(KILN_ERROR_MEMORY, "%s", shortage) : KILN_OK;
}

static kiln_status finish(const struct device_scope *scope, const struct call *call,
                          const kiln_tune_options *options) {
    pthread_mutex_lock(&scope->context->tuning);
    invite(scope->device, false);
    kiln_prebuilder_hurry(scope->context->prebuilder, true);
    struct backlog_entry *starved = NULL;
    kiln_status status = work_off(scope, call, options, &starved);
    while (starved) move_entry(&starved, &scope->device->backlog);
    for (struct backlog_entry *entry = scope->device->backlog; entry; entry = entry->next)
        kiln_job_rest(&entry->job);
    kiln_prebuilder_hurry(scope->context->prebuilder, false);
    pthread_mutex_unlock(&scope->context->tuning);
    return status;
}

kiln_status kiln_backlog_settle(const struct device_scope *scope, const struct call *call,
                                const struct solution **best) {
    bool capturing = false;
    kiln_tune_options options = {.seconds = scope->context->plan_seconds};
    KILN_TRY(scope->device->ops->capturing(scope->stream, &capturing));
    kiln_status status = kiln_solution_pending(call->solution) && !capturing
                             ? finish(scope, call, &options)
                             : KILN_OK;
    *best = kiln_solution_serve(scope->context, call->binding, call->solution);
    if (status == KILN_ERROR_DEVICE) return status;
    if (!(*best)->objection) return KILN_OK;
    return KILN_FAIL(KILN_ERROR_MISMATCH, "%s: %s has served unchecked, and is wrong: %s",
                     (*best)->key, (*best)->config, (*best)->objection);
}

kiln_status kiln_backlog_finish(const struct device_scope *scope,
                                const kiln_tune_options *options) {
    return finish(scope, NULL, options);
}

int kiln_backlog_count(const struct device_scope *scope) {
    pthread_mutex_lock(&scope->context->tuning);
    int count = count_entries(scope->device, NULL);
    pthread_mutex_unlock(&scope->context->tuning);
    return count;
}

void kiln_backlog_free(const kiln_context *context, struct device *device) {
    record_misses(context, device, device->solutions);
    while (device->backlog) drop(&device->backlog);
}
