/* The background mode, on the mock driver: a call answers at once, and later ones get the winner.
 */
#include "tests/mock/support.h"
#include "tests/support/capture.h"

#include "base/system.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 8, KEYS = 6, PATIENCE_SECONDS = 300 };

/* Its best config is far from the top of its ranking, so the search takes several slices. */
static const char PROBLEM[] = "test.valley width=6", DEFAULT[] = "a=1,b=1,c=1,d=1",
                  BEST[] = "a=5,b=2,c=6,d=3";
enum { DEFAULT_MICROSECONDS = 56, BEST_MICROSECONDS = 10 };
static struct mock *mock;

static kiln_context *open_with(kiln_options options) {
    options.mode = KILN_MODE_BACKGROUND;
    return open_context(options);
}

static kiln_context *open_plainly(void) { return open_with((kiln_options){0}); }

/* The mock's kernels touch no memory. */
static kiln_status run(kiln_context *kiln, int count, kiln_stream stream) {
    kiln_arg args[] = {{"x", SHAPE(KILN_F32, count)}, {"y", SHAPE(KILN_F32, count)}};
    args[0].tensor.data = (void *)0x10000000, args[1].tensor.data = (void *)0x20000000;
    return kiln_run(kiln, PROBLEM, args, 2, stream);
}

static int stop_at_once(void *user, const kiln_progress *progress) { return 1; }

static int stop_after_one(void *user, const kiln_progress *progress) { return progress->keys_done; }

struct state {
    char config[32];
    int left;
};

/* Of the n-th key that was served. */
static struct state state_of(kiln_context *kiln, int n) {
    kiln_report *report = NULL;
    struct state state;
    char path[32];
    snprintf(path, sizeof path, "problems/%d/config", n);
    assert_ok(kiln_wait(kiln,
                        &(kiln_tune_options){sizeof(kiln_tune_options), .progress = stop_at_once},
                        NULL, &report));
    snprintf(state.config, sizeof state.config, "%s", kiln_report_text(report, path));
    state.left = (int)kiln_report_number(report, "left");
    kiln_report_destroy(report);
    return state;
}

#define RUN_UNTIL(kiln, condition)                                                                 \
    for (double deadline = kiln_now() + PATIENCE_SECONDS; !(condition); usleep(1000)) {            \
        assert_true(kiln_now() < deadline);                                                        \
        assert_ok(run(kiln, 1000, NULL));                                                          \
    }

static void assert_exits_well(pid_t child) {
    int code = -1;
    assert_int_equal(waitpid(child, &code, 0), child);
    assert_int_equal(code, 0);
}

static void calls_alone_bring_the_winner(void **state) {
    kiln_context *kiln = open_plainly();
    assert_ok(run(kiln, 1000, NULL));
    assert_int_equal(stats_of(kiln).compiled, 1);
    assert_int_equal(stats_of(kiln).timed, 0);
    assert_string_equal(state_of(kiln, 0).config, DEFAULT);
    RUN_UNTIL(kiln, state_of(kiln, 0).left == 0);
    assert_string_equal(state_of(kiln, 0).config, BEST);

    kiln = open_plainly();
    assert_ok(run(kiln, 1000, NULL));
    assert_int_equal(state_of(kiln, 0).left, 0);
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_int_equal(stats_of(kiln).compiled, 0);
    assert_int_equal(warnings, 0);
}

static void it_needs_no_database(void **state) {
    kiln_context *kiln = open_with((kiln_options){.database = ""});
    assert_string_equal(kiln_plan_config(make_plan(kiln, PROBLEM, NULL, 0)), BEST);
    assert_in_range(stats_of(kiln).compiled, 24, stats_of(kiln).timed + 8); /* each but once */
}

static void a_short_process_loses_nothing(void **state) {
    kiln_context *whole = open_with((kiln_options){.database = ""}), *kiln = open_plainly();
    make_plan(whole, PROBLEM, NULL, 0);
    pid_t child = fork();
    if (!child) {
        RUN_UNTIL(kiln, stats_of(kiln).timed > 0);
        exit(0); /* with compiles under way */
    }
    assert_exits_well(child);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM misses"), 1);
    assert_ok(run(kiln, 1000, NULL));
    assert_string_not_equal(state_of(kiln, 0).config, DEFAULT);
    assert_int_equal(state_of(kiln, 0).left, 1);
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_true(stats_of(kiln).compiled < stats_of(whole).compiled);
    assert_true(stats_of(kiln).timed < stats_of(whole).timed);
}

static void a_deterministic_key_keeps_its_config(void **state) {
    kiln_context *kiln = open_with((kiln_options){.deterministic = 1});
    assert_ok(run(kiln, 1000, NULL));
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, DEFAULT);
    kiln = open_with((kiln_options){.deterministic = 1});
    assert_ok(run(kiln, 1000, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
}

static void so_does_a_deterministic_problem_but_only_once_it_has_served(void **state) {
    kiln_context *kiln = open_with((kiln_options){.database = ""});
    kiln_arg args[] = {{"x", upload(kiln, SHAPE(KILN_F32, 9), NULL)},
                       {"y", upload(kiln, SHAPE(KILN_F32, 9), NULL)}};
    assert_ok(kiln_run(kiln, "test.valley width=6 deterministic=true", args, 2, NULL));
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, DEFAULT);
    assert_string_equal(
        kiln_plan_config(make_plan(kiln, "test.valley width=6 deterministic=true", NULL, 0)), BEST);
}

static void an_illegal_winner_is_replaced(void **state) {
    make_plan(open_plainly(), PROBLEM, NULL, 0);
    query("kiln.db", "UPDATE winners SET config = 'a=9'");
    assert_string_equal(kiln_plan_config(make_plan(open_plainly(), PROBLEM, NULL, 0)), BEST);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM winners WHERE config = 'a=9'"), 0);
    assert_int_equal(warnings, 0);
}

/* The old timings say that the default is the best. */
static void a_stale_winner_serves_until_it_is_replaced(void **state) {
    make_plan(open_plainly(), PROBLEM, NULL, 0);
    query("kiln.db", "UPDATE winners SET config = 'a=1,b=1,c=1,d=1', fingerprint = 'old'");
    query("kiln.db", "UPDATE trials SET microseconds = 1000 / microseconds");
    kiln_context *frozen = open_context((kiln_options){.mode = KILN_MODE_FROZEN});
    assert_string_equal(kiln_plan_config(make_plan(frozen, PROBLEM, NULL, 0)), DEFAULT);

    kiln_context *kiln = open_plainly();
    assert_ok(run(kiln, 1000, NULL));
    assert_string_equal(state_of(kiln, 0).config, DEFAULT);
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);

    kiln = open_plainly();
    assert_string_equal(kiln_plan_config(make_plan(kiln, PROBLEM, NULL, 0)), BEST);
    assert_int_equal(stats_of(kiln).timed, 0);
}

static void an_empty_call_lends_no_inputs(void **state) {
    kiln_context *kiln = open_plainly();
    assert_ok(run(kiln, 1, NULL));
    for (double deadline = kiln_now() + PATIENCE_SECONDS; !stats_of(kiln).timed; usleep(1000)) {
        assert_true(kiln_now() < deadline);
        assert_ok(run(kiln, 0, NULL));
    }
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM winners WHERE microseconds > 0"), 1);
}

/* ---- First answers --------------------------------------------------------------------------- */

static void it_is_the_default(void **state) {
    kiln_context *kiln = NULL;
    assert_ok(kiln_context_create(NULL, &kiln));
    assert_int_equal(kiln_context_options(kiln)->mode, KILN_MODE_BACKGROUND);
    kiln_context_destroy(kiln);
}

static void a_new_bucket_compiles_nothing(void **state) {
    kiln_context *kiln = open_with((kiln_options){.database = ""});
    make_plan(kiln, PROBLEM, NULL, 0);
    uint64_t compiled = stats_of(kiln).compiled;
    assert_ok(run(kiln, 3, NULL));
    assert_ok(run(kiln, 4000, NULL));
    assert_ok(run(kiln, 16000, NULL));
    assert_string_equal(state_of(kiln, 1).config, BEST);
    assert_string_equal(state_of(kiln, 2).config, BEST);
    assert_string_equal(state_of(kiln, 3).config, DEFAULT); /* too far above where it was chosen */
    assert_int_equal(stats_of(kiln).compiled, compiled);
    assert_int_equal(state_of(kiln, 0).left, 3);
}

static void a_new_winner_serves_the_buckets_beside_it(void **state) {
    kiln_context *kiln = open_with((kiln_options){.database = ""});
    assert_ok(run(kiln, 2000, NULL));
    assert_ok(run(kiln, 10, NULL));
    make_plan(kiln, PROBLEM, NULL, 0);
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_string_equal(state_of(kiln, 1).config, DEFAULT);
    assert_int_equal(state_of(kiln, 0).left, 2);
}

static void the_key_with_the_most_traffic_comes_first(void **state) {
    static const int counts[] = {1 << 10, 1 << 16, 1 << 13}, calls[] = {4, 1, 64};
    kiln_context *kiln = open_plainly();
    for (int key = 0; key < 3; key++)
        for (int call = 0; call < calls[key]; call++) assert_ok(run(kiln, counts[key], NULL));
    assert_ok(kiln_wait(kiln,
                        &(kiln_tune_options){sizeof(kiln_tune_options), .progress = stop_after_one},
                        NULL, NULL));
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM winners"), 1);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM winners WHERE key LIKE '%=8192 %'"), 1);
}

static void every_key_has_a_first_pass_before_any_has_the_rest(void **state) {
    kiln_context *kiln = open_plainly();
    assert_ok(run(kiln, 10, NULL));
    RUN_UNTIL(kiln, stats_of(kiln).timed && query("kiln.db", "SELECT count(*) FROM winners") == 2);
    assert_int_equal(query("kiln.db", "SELECT max(effort) FROM winners"), 0);
    RUN_UNTIL(kiln, query("kiln.db", "SELECT min(effort) FROM winners") == 2);
    assert_string_equal(state_of(kiln, 1).config, BEST);
}

static void a_quick_wait_ends_with_the_first_pass(void **state) {
    kiln_context *whole = open_with((kiln_options){.database = ""}), *kiln = open_plainly();
    make_plan(whole, PROBLEM, NULL, 0);
    assert_ok(run(kiln, 1000, NULL));
    assert_ok(kiln_wait(
        kiln, &(kiln_tune_options){sizeof(kiln_tune_options), .effort = KILN_EFFORT_QUICK}, NULL,
        NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_true(stats_of(kiln).timed < stats_of(whole).timed);
    kiln = open_plainly();
    assert_ok(run(kiln, 1000, NULL));
    assert_int_equal(state_of(kiln, 0).left, 0);
}

static void a_winner_without_its_binary_is_compiled_meanwhile(void **state) {
    kiln_context *tuner = open_with((kiln_options){.database = scratch_path("tuned.db")});
    make_plan(tuner, PROBLEM, NULL, 0);
    assert_ok(kiln_search(tuner, "test.valley width=6 N=2000 config=a=1,b=1,c=1,d=1", NULL, 0, NULL,
                          NULL, NULL));
    assert_ok(kiln_db_export(tuner, scratch_path("shipped.db"), NULL, 0, NULL));
    kiln_context *kiln = open_with((kiln_options){.shipped = scratch_path("shipped.db")});
    assert_ok(run(kiln, 2000, NULL));
    assert_ok(run(kiln, 1000, NULL));
    assert_int_equal(stats_of(kiln).compiled, 1);
    assert_string_equal(state_of(kiln, 1).config, DEFAULT);
    kiln_plan *plan = make_plan(kiln, PROBLEM, NULL, 0);
    assert_string_equal(kiln_plan_config(plan), BEST);
    assert_int_equal(kiln_plan_origin(plan), KILN_ORIGIN_SHIPPED);
    assert_int_equal(stats_of(kiln).compiled, 2);
    assert_int_equal(stats_of(kiln).timed, 0);
}

/* Waits until so many sources have gone to the compiler, and no more have. */
static void await_compiles(kiln_context *kiln, uint64_t count) {
    for (double deadline = kiln_now() + PATIENCE_SECONDS; stats_of(kiln).compiled < count;
         usleep(1000))
        assert_true(kiln_now() < deadline);
    assert_int_equal(stats_of(kiln).compiled, count);
}

static void what_is_foreseen_is_compiled_once(void **state) {
    kiln_context *kiln = open_with((kiln_options){.database = ""});
    setenv("MOCK_COMPILE_SECONDS", "0.1", 1);
    assert_ok(kiln_foresee(kiln, "test.valley width=6 N=100000", NULL, 0, NULL));
    assert_ok(kiln_foresee(kiln, "test.valley width=6 N=50", NULL, 0, NULL));
    await_compiles(kiln, 1);
    assert_ok(run(kiln, 1000, NULL)); /* while that compile is under way */
    assert_int_equal(stats_of(kiln).compiled, 1);
    unsetenv("MOCK_COMPILE_SECONDS");
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_refused(kiln_foresee(kiln, "test.valley colour=red", NULL, 0, NULL), "colour");
}

static void a_call_does_not_wait_its_turn_behind_what_is_foreseen(void **state) {
    enum { OTHERS = 200 };
    kiln_context *kiln = open_with((kiln_options){.database = ""});
    char problem[64];
    setenv("MOCK_COMPILE_SECONDS", "0.5", 1);
    for (int i = 0; i < OTHERS; i++) {
        snprintf(problem, sizeof problem, "test.valley note=n%d", i);
        assert_ok(kiln_foresee(kiln, problem, NULL, 0, NULL));
    }
    assert_ok(kiln_foresee(kiln, PROBLEM, NULL, 0, NULL));
    assert_ok(run(kiln, 1000, NULL));
    assert_true(stats_of(kiln).compiled < OTHERS);
    unsetenv("MOCK_COMPILE_SECONDS");
}

/* ---- Wrong configs --------------------------------------------------------------------------- */

static void a_disturbed_slice_still_condemns(void **state) {
    kiln_context *kiln = open_with((kiln_options){.tune_seconds = 1e-3});
    kiln_status status = KILN_OK;
    mock->disturbed = true;
    mock->wrong = DEFAULT_MICROSECONDS;
    for (double end = kiln_now() + PATIENCE_SECONDS; !warnings && kiln_now() < end; usleep(1000))
        status = run(kiln, 1000, NULL);
    mock->disturbed = false;
    mock->wrong = 0;
    assert_fails(status, KILN_ERROR_MISMATCH, "has served unchecked, and is wrong");
}

static void a_winner_that_is_wrong_elsewhere_serves_no_neighbour(void **state) {
    kiln_context *kiln = open_plainly();
    mock->wrong = BEST_MICROSECONDS;
    make_plan(kiln, "test.valley width=6 N=4000", NULL, 0);
    mock->wrong = 0;
    assert_ok(run(kiln, 500, NULL));
    assert_string_equal(kiln_plan_config(make_plan(kiln, PROBLEM, NULL, 0)), BEST);
    assert_string_not_equal(state_of(kiln, 1).config, BEST);
}

/* ---- Giving way ------------------------------------------------------------------------------ */

/* It has `room` for so many blocks, each under a megabyte and not of the `lacking` size. */
static struct {
    int room, held, refusals;
    size_t lacking;
} heap;

static void *allocate(void *user, size_t bytes, kiln_stream stream) {
    bool refused = heap.held == heap.room || bytes >= 1 << 20 || bytes == heap.lacking;
    heap.refusals += refused;
    if (refused) return NULL;
    heap.held++;
    return memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0,
                  bytes); /* as the mock's own is */
}

static void release(void *user, void *memory, kiln_stream stream) {
    heap.held--;
    free(memory);
}

static void it_tries_again_when_there_is_memory(void **state) {
    kiln_context *kiln = open_with((kiln_options){.allocate = allocate, .release = release});
    heap.room = 1; /* for the call's own workspace */
    RUN_UNTIL(kiln, heap.refusals > 0);
    assert_int_equal(heap.held, 0);
    assert_fails(kiln_wait(kiln, NULL, NULL, NULL), KILN_ERROR_MEMORY, "the allocator refused");
    assert_string_equal(state_of(kiln, 0).config, DEFAULT);
    heap.room = 1000;
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_int_equal(heap.held, 0);
}

/* Here the inputs and outputs fit, so memory runs out only once a config is being tried. */
static void a_shortage_rejects_no_config(void **state) {
    kiln_context *kiln = open_with((kiln_options){.allocate = allocate, .release = release});
    heap.room = 1000;
    assert_ok(run(kiln, 1000, NULL));
    heap.lacking = 1000 * sizeof(float); /* for the expected output */
    kiln_status status = kiln_wait(kiln, NULL, NULL, NULL);
    heap.lacking = 0;
    assert_fails(status, KILN_ERROR_MEMORY, "the allocator refused");
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
    assert_int_equal(query("kiln.db", "SELECT count(rejection) FROM trials"), 0);
}

/* The large key goes first, and its output does not fit. */
static void a_key_without_memory_holds_up_no_other(void **state) {
    kiln_context *kiln = open_with((kiln_options){.allocate = allocate, .release = release});
    heap.room = 1000;
    assert_ok(run(kiln, (1 << 18) - 64, NULL));
    assert_ok(run(kiln, 1000, NULL));
    assert_fails(kiln_wait(kiln, NULL, NULL, NULL), KILN_ERROR_MEMORY, "the allocator refused");
    assert_string_equal(state_of(kiln, 1).config, BEST);
    assert_int_equal(state_of(kiln, 0).left, 1);
}

static void *wait_elsewhere(void *kiln) {
    return kiln_wait(kiln, NULL, CU_STREAM_PER_THREAD, NULL) ? NULL : kiln;
}

static void captures_stay_valid(void **state) {
    kiln_context *kiln = open_plainly();
    pthread_t thread = 0;
    void *waited = NULL;
    struct capture capture = begin_capture();
    for (double end = kiln_now() + 1; kiln_now() < end; usleep(100000))
        assert_ok(run(kiln, 1000, capture.stream));
    assert_refused(kiln_wait(kiln, NULL, capture.stream, NULL), "captured");
    assert_int_equal(stats_of(kiln).compiled, 1);
    assert_int_equal(pthread_create(&thread, NULL, wait_elsewhere, kiln), 0);
    pthread_join(thread, &waited);
    assert_non_null(waited);
    end_capture(&capture);
    replay(&capture);
    drop_capture(&capture);
    assert_string_equal(state_of(kiln, 0).config, BEST);
}

static void disturbed_timings_crown_nothing(void **state) {
    kiln_context *kiln = open_plainly();
    mock->disturbed = true;
    RUN_UNTIL(kiln, stats_of(kiln).timed > 0);
    assert_string_equal(state_of(kiln, 0).config, DEFAULT);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM winners"), 0);
    mock->disturbed = false;
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_string_equal(state_of(kiln, 0).config, BEST);
}

/* ---- Processes ------------------------------------------------------------------------------- */

static void it_ends_cleanly_at_any_moment(void **state) {
    long live = mock->live;
    setenv("MOCK_COMPILE_SECONDS", "0.002", 1);
    for (int moment = 1; moment < 12; moment++) {
        kiln_context *kiln = NULL;
        kiln_options options = {sizeof options, .database = "", .op_path = "tests/ops",
                                .mode = KILN_MODE_BACKGROUND};
        assert_ok(kiln_context_create(&options, &kiln));
        for (int key = 0; key < KEYS; key++) assert_ok(run(kiln, 16 << key, NULL));
        assert_ok(kiln_wait(
            kiln, &(kiln_tune_options){sizeof(kiln_tune_options), .seconds = 0.02 * moment}, NULL,
            NULL));
        pid_t child = fork();
        if (!child) {
            kiln_status status = run(kiln, 16, NULL);
            kiln_context_destroy(kiln);
            _exit((int)status);
        }
        kiln_context_destroy(kiln);
        assert_exits_well(child);
        assert_int_equal(mock->live, live);
    }
    unsetenv("MOCK_COMPILE_SECONDS");
}

/* The other context stands for a process that has begun the key, and then makes no more calls. */
static void a_wait_takes_over_from_an_idle_process(void **state) {
    kiln_context *idle = open_plainly(), *kiln = open_with((kiln_options){.tune_seconds = 600});
    kiln_tune_options options = {sizeof options, .seconds = 60};
    RUN_UNTIL(idle, stats_of(idle).timed > 0);
    assert_ok(run(kiln, 1000, NULL));
    assert_ok(kiln_wait(kiln, &options, NULL, NULL));
    assert_int_equal(state_of(kiln, 0).left, 0);
    uint64_t timed = stats_of(idle).timed;
    assert_ok(kiln_wait(idle, NULL, NULL, NULL));
    assert_string_equal(state_of(idle, 0).config, BEST);
    assert_int_equal(stats_of(idle).timed, timed);
}

struct outcome {
    struct state states[KEYS];
    uint64_t timed;
};

/* On its own, each would find other winners. */
static void ranks_share_the_work_and_agree(void **state) {
    struct outcome *outcomes = mmap(NULL, RANKS * sizeof *outcomes, PROT_READ | PROT_WRITE,
                                    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    kiln_context *kiln = open_with((kiln_options){.tune_seconds = 600});
    pid_t children[RANKS];
    for (int i = 0; i < RANKS; i++) {
        if ((children[i] = fork())) continue;
        setenv("MOCK_JITTER", "50", 1);
        for (int key = 0; key < KEYS; key++) assert_ok(run(kiln, 16 << key, NULL));
        kiln_status status = kiln_wait(kiln, NULL, NULL, NULL);
        for (int key = 0; key < KEYS; key++) outcomes[i].states[key] = state_of(kiln, key);
        outcomes[i].timed = stats_of(kiln).timed;
        _exit((int)status);
    }
    uint64_t timed = 0;
    for (int i = 0; i < RANKS; i++) assert_exits_well(children[i]);
    for (int i = 0; i < RANKS; i++) {
        for (int key = 0; key < KEYS; key++)
            assert_string_equal(outcomes[i].states[key].config, outcomes[0].states[key].config);
        timed += outcomes[i].timed;
    }
    assert_in_range(timed, KEYS, 2 * query("kiln.db", "SELECT count(*) FROM trials"));
    munmap(outcomes, RANKS * sizeof *outcomes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(calls_alone_bring_the_winner),
        TEST(it_needs_no_database),
        TEST(a_short_process_loses_nothing),
        TEST(a_deterministic_key_keeps_its_config),
        TEST(it_tries_again_when_there_is_memory),
        TEST(a_shortage_rejects_no_config),
        TEST(a_key_without_memory_holds_up_no_other),
        TEST(a_disturbed_slice_still_condemns),
        TEST(a_winner_that_is_wrong_elsewhere_serves_no_neighbour),
        TEST(a_wait_takes_over_from_an_idle_process),
        TEST(captures_stay_valid),
        TEST(disturbed_timings_crown_nothing),
        TEST(it_ends_cleanly_at_any_moment),
        TEST(ranks_share_the_work_and_agree),
        TEST(it_is_the_default),
        TEST(so_does_a_deterministic_problem_but_only_once_it_has_served),
        TEST(an_illegal_winner_is_replaced),
        TEST(a_stale_winner_serves_until_it_is_replaced),
        TEST(an_empty_call_lends_no_inputs),
        TEST(a_new_winner_serves_the_buckets_beside_it),
        TEST(every_key_has_a_first_pass_before_any_has_the_rest),
        TEST(a_quick_wait_ends_with_the_first_pass),
        TEST(the_key_with_the_most_traffic_comes_first),
        TEST(a_new_bucket_compiles_nothing),
        TEST(a_winner_without_its_binary_is_compiled_meanwhile),
        TEST(what_is_foreseen_is_compiled_once),
        TEST(a_call_does_not_wait_its_turn_behind_what_is_foreseen),
    };
    mock = use_mock();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
