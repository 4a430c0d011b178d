/* kiln worker: one search, in a process that `kiln tune` can afford to lose. */
#include "cli/child.h"
#include "cli/job.h"
#include "cli/tune.h"
#include "runtime/loader.h"
#include "runtime/tuner.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { TRIALS_SHOWN = 8, LOCK_SECONDS = 300 /* a long merge must not cost a finished search */ };

static FILE *events;
static bool spoiled;

/* With nobody listening, there is nobody to work for. */
static void send(json_t *event) {
    if (json_dumpf(event, events, JSON_COMPACT) || fputc('\n', events) == EOF || fflush(events))
        _exit(1);
    json_decref(event);
}

static void send_log(void *user, kiln_log_level level, const char *message) {
    send(json_pack("{s:i, s:o}", "log", level, "text", cli_text(message)));
}

static void send_activity(enum activity activity, const char *config) {
    send(json_pack("{s:i, s:o}", "activity", activity, "config", cli_text(config)));
}

static void send_verdict(const struct trial *trial) {
    send(json_pack("{s:o}", "verdict", cli_report_trial(trial)));
}

static double number(const json_t *row, const char *name) {
    return json_number_value(json_object_get(row, name));
}

/* The trials point into `input`. */
static kiln_status read_input(const json_t *input, struct arena *arena, struct mandate *mandate) {
    json_t *rows = json_object_get(input, "verdicts"), *row = NULL;
    struct trials *trials = &mandate->verdicts;
    const char *config = NULL;
    if (!rows) return KILN_BAD_INPUT("a worker is started by `kiln tune`");
    mandate->careful = json_is_true(json_object_get(input, "careful"));
    trials->items = kiln_arena_alloc(arena, json_object_size(rows), sizeof *trials->items);
    if (!trials->items) return KILN_NO_MEMORY();
    json_object_foreach (rows, config, row) {
        trials->items[trials->count++] =
            (struct trial){.config = config,
                           .rejection = json_string_value(json_object_get(row, "rejection")),
                           .microseconds = number(row, "microseconds"),
                           .spread = number(row, "spread"),
                           .error = number(row, "error")};
    }
    return KILN_OK;
}

static int quickest_first(const void *a, const void *b) {
    const struct trial *x = a, *y = b;
    if (x->finalist != y->finalist) return x->finalist ? -1 : 1;
    if (!x->rejection != !y->rejection) return x->rejection ? 1 : -1;
    return (x->microseconds > y->microseconds) - (x->microseconds < y->microseconds);
}

static json_t *make_report(const struct job *job, struct tuning *tuning) {
    const struct invocation *call = job->call;
    struct trials *trials = &tuning->trials;
    json_t *report = cli_job_report(job, "{s:o}", "key", cli_text(job->binding.key));
    json_t *rows = json_array();
    cli_report_winner(report, &tuning->winner);
    json_object_set_new(report, "tried", json_integer(trials->count));
    json_object_set_new(report, "stored_in",
                        cli_text(tuning->stored ? call->context->options.database : NULL));
    qsort(trials->items, (size_t)trials->count, sizeof *trials->items, quickest_first);
    for (int i = 0; i < trials->count; i++)
        if (call->verbose || i < TRIALS_SHOWN || trials->items[i].rejection)
            json_array_append_new(rows, cli_report_trial(&trials->items[i]));
    json_object_set_new(report, "trials", rows);
    return report;
}

/* Storing is all that this command is for, so here, unlike in an op, the store may fail it. */
static kiln_status check_database(const char *path) {
    struct tunedb *db = NULL;
    kiln_status status =
        *path ? kiln_tunedb_open_within(path, TUNEDB_WRITE, LOCK_SECONDS, &db) : KILN_OK;
    if (db) status = kiln_tunedb_check_writable(db);
    kiln_tunedb_close(db);
    return status ? KILN_FAIL(KILN_ERROR_IO, "a winner could not be stored: %s", kiln_last_error())
                  : KILN_OK;
}

static kiln_status search(struct job *job, const json_t *input, json_t **report) {
    static const struct watcher watcher = {send_activity, send_verdict};
    struct invocation *call = job->call;
    const char *database = call->context->options.database;
    struct mandate mandate = {.effort = call->effort,
                              .seconds = call->budget > 0 ? call->budget : INFINITY,
                              .replace = true,
                              .watcher = &watcher};
    struct tuning tuning;
    struct program validator; /* so that the database serves `kiln run` where nothing can compile */
    KILN_TRY(read_input(input, &call->arena, &mandate));
    KILN_TRY(check_database(database));
    KILN_TRY(
        kiln_prepare(&job->visit, &job->binding, PROGRAM_VALIDATE, NULL, &call->arena, &validator));
    kiln_status status =
        kiln_tune(&job->visit, &job->binding, job->given, &mandate, &call->arena, &tuning);
    spoiled = tuning.spoiled;
    KILN_TRY(status);
    const struct winner *winner = &tuning.winner;
    if (winner->effort == EFFORT_BRIEF) /* the mark by which --misses and --stale come back to it */
        kiln_store_put_miss(
            call->context->store,
            &(struct miss){winner->shape.key, winner->shape.device, winner->problem, 1});
    *report = make_report(job, &tuning);
    if (tuning.stored || !*database) return KILN_OK;
    return KILN_FAIL(KILN_ERROR_IO, "the winner could not be stored in %s", database);
}

static kiln_status tune(struct job *job, json_t **report) {
    if (job->call->context->choice.kind == DEVICE_CPU)
        return KILN_BAD_INPUT("the cpu device has nothing to tune");
    if (job->binding.empty)
        return KILN_BAD_INPUT("%s has a dimension of 0, so there is nothing to time",
                              job->binding.problem);
    json_t *input = json_loadf(stdin, 0, NULL);
    kiln_status status = search(job, input, report);
    json_decref(input);
    return status;
}

kiln_status cli_worker(struct invocation *call, json_t **report) {
    events = fcntl(CLI_EVENTS, F_SETFD, FD_CLOEXEC) == 0 ? fdopen(CLI_EVENTS, "w") : NULL;
    if (!events) return KILN_BAD_INPUT("a worker is started by `kiln tune`");
    /* It must not outlive its parent. If that has died already, the first event will tell. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    call->context->options.log = send_log;
    call->context->lock_seconds = LOCK_SECONDS;
    send_activity(ACTIVITY_OWN, NULL);

    json_t *own = NULL;
    kiln_status status = cli_with_job(call, &own, tune);
    send(json_pack("{s:i, s:o, s:b, s:o?}", "status", status, "text", cli_text(kiln_last_error()),
                   "spoiled", spoiled, "report", own));
    if (spoiled) _exit(0); /* tidying up could hang or crash */
    return KILN_OK;
}
