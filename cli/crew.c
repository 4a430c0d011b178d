/* Keeps a worker on each device. When one hangs or dies, the config that it was on is rejected, and
 * a new worker goes on from the verdicts so far. Each such start needs a new rejection, so a search
 * always ends. */
#include "base/system.h"
#include "cli/tune.h"
#include "runtime/tuner.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    DEFAULT_TIMEOUT = 20, /* seconds, for a config's checks and samples */
    PATIENCE = 30,        /* such timeouts, for a compile or the reference */
    TICK_MILLISECONDS = 200,
    READ_BYTES = 1 << 16,
    BAR_WIDTH = 20
};

struct worker {
    const struct seat *seat;
    struct chore *chore; /* NULL while it is idle */
    double began;
    json_t *verdicts; /* by config, in the order tried */

    /* Of the present process. */
    pid_t pid;
    int events;
    char *unread;
    size_t unread_size;
    json_t *activity, *outcome; /* the latest such events */
    double silence;             /* seconds since that activity began */
    bool rejected, timed_out;
};

struct crew {
    struct invocation *call;
    struct agenda *agenda;
    struct worker *workers;
    struct pollfd *polls;
    double deadline, timeout;
    bool halted; /* no further chore is begun */

    int total, finished;
    double seconds_spent; /* on those finished */
    char news[KILN_MESSAGE_SIZE];
};

/* ---- Processes ------------------------------------------------------------------------------- */

static const char **command_line(const struct crew *crew, const struct worker *worker,
                                 struct arena *arena) {
    const struct invocation *call = crew->call;
    size_t count = 0;
    while (call->inputs[count]) count++;
    const char **argv = kiln_arena_alloc(arena, 2 * count + 20, sizeof *argv), **at = argv;
    const char *budget = kiln_arena_format(arena, "%f", fmax(crew->deadline - kiln_now(), 1e-3));
    if (!argv || !budget) return NULL;
    const char *flags[][2] = {
        {"kiln", "worker"},
        {"--device", worker->seat->name},
        {"--db", call->context->options.database},
        {"--effort", cli_effort_names[worker->chore->effort]},
        {"--ops", call->options.op_path},
        {"--budget", isfinite(crew->deadline) ? budget : NULL},
    };
    for (size_t i = 0; i < KILN_COUNT(flags); i++)
        if (flags[i][1]) *at++ = flags[i][0], *at++ = flags[i][1];
    for (size_t i = 0; i < count; i++) *at++ = "--in", *at++ = call->inputs[i];
    if (call->options.deterministic) *at++ = "--deterministic";
    if (crew->agenda->lone && (call->json || call->verbose)) *at++ = "--verbose";
    *at++ = "--";
    *at = worker->chore->problem;
    return argv;
}

/* A file in memory, so that nothing waits for the worker to read it. -1 on failure. */
static int write_verdicts(json_t *verdicts) {
    json_t *rows = json_array(), *row = NULL;
    const char *config = NULL;
    json_object_foreach (verdicts, config, row) {
        json_array_append(rows, row);
    }
    char *text = json_dumps(rows, JSON_COMPACT);
    int file = text ? memfd_create("verdicts", MFD_CLOEXEC) : -1;
    if (file >= 0 && pwrite(file, text, strlen(text), 0) != (ssize_t)strlen(text)) {
        close(file);
        file = -1;
    }
    free(text);
    json_decref(rows);
    return file;
}

/* What a kernel prints goes to standard error, to keep the report clean. */
static int launch(const char **argv, int input, int events, pid_t *pid) {
    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error) return error;
    error = posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    if (!error) error = posix_spawn_file_actions_adddup2(&actions, events, CLI_EVENTS);
    if (!error) error = posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    if (!error) error = posix_spawn(pid, "/proc/self/exe", &actions, NULL, (char **)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

static kiln_status spawn(const struct crew *crew, struct worker *worker) {
    struct arena arena = {0};
    const char **argv = command_line(crew, worker, &arena);
    int input = write_verdicts(worker->verdicts), ends[2] = {-1, -1};
    int error = !argv || input < 0 || pipe2(ends, O_CLOEXEC) != 0
                    ? (errno ? errno : ENOMEM)
                    : launch(argv, input, ends[1], &worker->pid);
    if (input >= 0) close(input);
    if (ends[1] >= 0) close(ends[1]);
    if (error && ends[0] >= 0) close(ends[0]);
    kiln_arena_free(&arena);
    if (error)
        return KILN_FAIL(KILN_ERROR_UNAVAILABLE, "cannot start a worker: %s", strerror(error));
    worker->events = ends[0];
    return KILN_OK;
}

/* Ends the process, which is no harm to one that has closed its pipe by dying. */
static int reap(struct worker *worker) {
    int code = 0;
    if (!worker->outcome) kill(worker->pid, SIGKILL);
    while (waitpid(worker->pid, &code, 0) < 0 && errno == EINTR) continue;
    close(worker->events);
    return code;
}

static void forget_process(struct worker *worker) {
    free(worker->unread);
    json_decref(worker->activity);
    json_decref(worker->outcome);
    *worker = (struct worker){.seat = worker->seat,
                              .chore = worker->chore,
                              .began = worker->began,
                              .verdicts = worker->verdicts};
}

/* ---- Chores ---------------------------------------------------------------------------------- */

/* Keys with no winner come first, so that a short budget covers as many as it can. */
static struct chore *next_chore(const struct crew *crew, const struct seat *seat) {
    struct chore *found = NULL;
    for (int i = 0; i < crew->agenda->count; i++) {
        struct chore *chore = &crew->agenda->chores[i];
        if (chore->state != CHORE_LEFT) continue;
        if (chore->model && strcmp(chore->model, seat->device.model) != 0) continue;
        if (!chore->stored.config) return chore;
        if (!found) found = chore;
    }
    return found;
}

static void finish(struct crew *crew, struct worker *worker, kiln_status status, const char *why) {
    struct chore *chore = worker->chore;
    chore->state = status ? CHORE_FAILED : CHORE_TUNED;
    chore->status = status;
    chore->failure = status ? kiln_arena_format(&crew->call->arena, "%s", why) : NULL;
    chore->report = json_incref(json_object_get(worker->outcome, "report"));
    if (!crew->agenda->lone) json_object_del(chore->report, "trials");
    if (status && !crew->agenda->lone) kiln_log(crew->call->context, KILN_LOG_WARNING, "%s", why);
    crew->halted |= status == KILN_ERROR_IO || status == KILN_ERROR_UNAVAILABLE;
    crew->finished++;
    crew->seconds_spent += kiln_now() - worker->began;
    forget_process(worker);
    json_decref(worker->verdicts);
    *worker = (struct worker){.seat = worker->seat};
}

static void start(struct crew *crew, struct worker *worker) {
    kiln_status status = spawn(crew, worker);
    if (status) finish(crew, worker, status, kiln_last_error());
}

static void assign(struct crew *crew, struct worker *worker) {
    bool late = kiln_now() > crew->deadline && !crew->agenda->lone;
    worker->chore = crew->halted || late ? NULL : next_chore(crew, worker->seat);
    if (!worker->chore) return;
    worker->chore->state = CHORE_RUNNING;
    worker->began = kiln_now();
    worker->verdicts = json_object();
    start(crew, worker);
}

static const char *text_of(const json_t *object, const char *name) {
    return json_string_value(json_object_get(object, name));
}

static int integer_of(const json_t *object, const char *name) {
    return (int)json_integer_value(json_object_get(object, name));
}

static void add_verdict(struct worker *worker, json_t *verdict) {
    const char *config = text_of(verdict, "config");
    if (text_of(json_object_get(worker->verdicts, config), "rejection")) return;
    worker->rejected |= text_of(verdict, "rejection") != NULL;
    json_object_set(worker->verdicts, config, verdict);
}

/* Says what became of a worker that left no outcome. False if the cause lies outside. */
static bool describe_death(const struct worker *worker, int code, char *text, size_t size) {
    bool compiling = integer_of(worker->activity, "activity") == ACTIVITY_COMPILING;
    int signal = WIFSIGNALED(code) ? WTERMSIG(code) : 0;
    if (worker->timed_out)
        snprintf(text, size, "it was still %s after %.0f s", compiling ? "compiling" : "running",
                 worker->silence);
    else if (signal)
        snprintf(text, size, "its process died: %s", strsignal(signal));
    else
        snprintf(text, size, "its process ended with status %d", WEXITSTATUS(code));
    return worker->timed_out ||
           (signal != SIGKILL && signal != SIGTERM && signal != SIGINT && signal != SIGHUP);
}

static void conclude(struct crew *crew, struct worker *worker) {
    char death[128], message[KILN_MESSAGE_SIZE];
    int code = reap(worker);
    const char *config = text_of(worker->activity, "config");
    bool spoiled = worker->outcome ? json_is_true(json_object_get(worker->outcome, "spoiled"))
                                   : describe_death(worker, code, death, sizeof death);
    if (spoiled && !worker->outcome && config) {
        json_t *verdict = cli_report_trial(&(struct trial){config, death, .error = NAN});
        add_verdict(worker, verdict);
        json_decref(verdict);
        kiln_log(crew->call->context, KILN_LOG_WARNING, "%s: rejected %s: %s", worker->chore->key,
                 config, death);
    }
    if (spoiled && worker->rejected) {
        forget_process(worker);
        start(crew, worker);
    } else if (worker->outcome) {
        finish(crew, worker, (kiln_status)integer_of(worker->outcome, "status"),
               text_of(worker->outcome, "text"));
    } else {
        snprintf(message, sizeof message, "the search for %s failed: %s", worker->chore->key,
                 death);
        finish(crew, worker, KILN_ERROR_DEVICE, message);
    }
}

/* ---- Listening ------------------------------------------------------------------------------- */

static void keep(json_t **slot, json_t *event) {
    json_decref(*slot);
    *slot = json_incref(event);
}

static void heed(struct crew *crew, struct worker *worker, json_t *event) {
    const char *text = text_of(event, "text");
    if (json_object_get(event, "activity")) {
        keep(&worker->activity, event);
        worker->silence = 0;
    } else if (text_of(json_object_get(event, "verdict"), "config")) {
        add_verdict(worker, json_object_get(event, "verdict"));
    } else if (text && json_object_get(event, "status")) {
        keep(&worker->outcome, event);
    } else if (text && integer_of(event, "log") == KILN_LOG_PROGRESS) {
        snprintf(crew->news, sizeof crew->news, "%s", text);
    } else if (text) {
        kiln_log(crew->call->context, (kiln_log_level)integer_of(event, "log"), "%s", text);
    }
}

/* False once there is no more to hear. */
static bool listen_to(struct crew *crew, struct worker *worker) {
    char *unread = realloc(worker->unread, worker->unread_size + READ_BYTES), *end = NULL;
    if (!unread) return false;
    worker->unread = unread;
    ssize_t got = read(worker->events, unread + worker->unread_size, READ_BYTES);
    if (got <= 0) return got < 0 && errno == EINTR;
    worker->unread_size += (size_t)got;
    while ((end = memchr(unread, '\n', worker->unread_size))) {
        json_t *event = json_loadb(unread, (size_t)(end - unread), 0, NULL);
        heed(crew, worker, event);
        json_decref(event);
        worker->unread_size -= (size_t)(end + 1 - unread);
        unread = end + 1;
    }
    memmove(worker->unread, unread, worker->unread_size);
    return true;
}

static void show_progress(const struct crew *crew) {
    char bar[BAR_WIDTH + 1] = "", estimate[32] = "";
    double busy = 0, under_way = 0;
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = i < BAR_WIDTH * crew->finished / crew->total ? '#' : '.';
    for (const struct worker *w = crew->workers; w < crew->workers + crew->agenda->seat_count; w++)
        if (w->chore) busy++, under_way += kiln_now() - w->began;
    if (crew->finished && busy > 0) {
        double work = (crew->total - crew->finished) * crew->seconds_spent / crew->finished;
        long left = lround(fmax(fmin((work - under_way) / busy, crew->deadline - kiln_now()), 1));
        snprintf(estimate, sizeof estimate, ", %ld:%02ld:%02ld left", left / 3600, left / 60 % 60,
                 left % 60);
    }
    if (crew->total > 1)
        kiln_log(crew->call->context, KILN_LOG_PROGRESS, "[%s] %d/%d%s  %s", bar, crew->finished,
                 crew->total, estimate, crew->news);
    else
        kiln_log(crew->call->context, KILN_LOG_PROGRESS, "%s", crew->news);
}

/* Waits for a tick at most. False if every worker is idle. */
static bool attend(struct crew *crew) {
    int count = crew->agenda->seat_count, busy = 0;
    for (int i = 0; i < count; i++) {
        struct worker *worker = &crew->workers[i];
        if (!worker->chore) assign(crew, worker);
        crew->polls[i] =
            (struct pollfd){.fd = worker->chore ? worker->events : -1, .events = POLLIN};
        busy += worker->chore != NULL;
    }
    if (!busy) return false;
    show_progress(crew);
    double before = kiln_now();
    poll(crew->polls, (nfds_t)count, TICK_MILLISECONDS);
    /* Time for which the whole job was suspended is no config's fault. */
    double waited = fmin(kiln_now() - before, 2e-3 * TICK_MILLISECONDS);
    for (int i = 0; i < count; i++) {
        struct worker *worker = &crew->workers[i];
        if (!worker->chore) continue;
        bool running = integer_of(worker->activity, "activity") == ACTIVITY_RUNNING;
        worker->silence += waited;
        worker->timed_out =
            !crew->polls[i].revents && worker->silence > crew->timeout * (running ? 1 : PATIENCE);
        if (worker->timed_out) kill(worker->pid, SIGKILL);
        if (worker->timed_out || (crew->polls[i].revents && !listen_to(crew, worker)))
            conclude(crew, worker);
    }
    return true;
}

kiln_status cli_work(struct invocation *call, struct agenda *agenda) {
    size_t count = (size_t)agenda->seat_count;
    struct crew crew = {.call = call,
                        .agenda = agenda,
                        .workers = kiln_arena_alloc(&call->arena, count, sizeof *crew.workers),
                        .polls = kiln_arena_alloc(&call->arena, count, sizeof *crew.polls),
                        .deadline = call->budget > 0 ? kiln_now() + call->budget : INFINITY,
                        .timeout = call->timeout > 0 ? call->timeout : DEFAULT_TIMEOUT};
    if (!crew.workers || !crew.polls) return KILN_NO_MEMORY();
    signal(SIGCHLD, SIG_DFL); /* were it ignored, there would be no exit codes */
    for (size_t i = 0; i < count; i++) crew.workers[i].seat = &agenda->seats[i];
    for (int i = 0; i < agenda->count; i++) crew.total += agenda->chores[i].state == CHORE_LEFT;
    while (attend(&crew)) continue;
    return KILN_OK;
}
