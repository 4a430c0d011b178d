/* The event ops reach past two billion entries, report bad data and stay within their tensors
 * whatever those hold, and replay from a graph.
 * Devices: sim, cuda. */
#include "base/scratch.h"
#include "tests/support/support.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { SPIKES, WEIGHT, INDICES, POST, LAYOUT, ARGS };
enum { TARGETS = 500, HEADER = 16 };

/* One for each way of addressing the synapses. Slices with no layout share the walk of mail. */
static const char *const strategies[] = {"slices,sorted=true,parts=1,block=256",
                                         "mail,parts=2,block=256", "rows"};

static char database[PATH_MAX + 16]; /* one for all the tests, which then share their binaries */

static kiln_context *untuned(void) {
    return open_context((kiln_options){.mode = KILN_MODE_NEAREST, .database = database});
}

/* One shared weight of 2, and a table that is left untouched. `spikes` has one dimension or two. */
static void make_args(kiln_context *kiln, kiln_tensor spikes, const bool *fired, int64_t n_conn,
                      kiln_arg args[ARGS]) {
    kiln_tensor indices = SHAPE(KILN_I32, spikes.shape[spikes.rank - 1], n_conn);
    indices.data = device_memory(kiln, kiln_tensor_bytes(&indices));
    kiln_arg prepared[] = {{"indices", indices}, {.name = "layout"}};
    assert_ok(kiln_infer(kiln, "event.prepare n_post=500", prepared, 2));
    prepared[1].tensor.data = device_memory(kiln, kiln_tensor_bytes(&prepared[1].tensor));
    args[SPIKES] = (kiln_arg){"spikes", upload(kiln, spikes, fired)};
    args[WEIGHT] = (kiln_arg){"weight", upload(kiln, SHAPE(KILN_F32, 1), (float[]){2})};
    args[INDICES] = prepared[0];
    args[POST] = (kiln_arg){.name = "post"};
    args[LAYOUT] = prepared[1];
    assert_ok(kiln_infer(kiln, "event.scatter n_post=500", args, ARGS));
    args[POST].tensor = upload(kiln, args[POST].tensor, NULL);
}

static void set_table(kiln_context *kiln, const kiln_arg args[ARGS], const int32_t *targets) {
    const kiln_tensor *indices = &args[INDICES].tensor;
    assert_ok(kiln_copy(kiln, indices->data, targets, kiln_tensor_bytes(indices), NULL));
    assert_ok(kiln_run(kiln, "event.prepare n_post=500", (kiln_arg[]){args[INDICES], args[LAYOUT]},
                       2, NULL));
}

static const float *scatter(kiln_context *kiln, const char *strategy, const kiln_arg args[ARGS]) {
    char problem[96];
    snprintf(problem, sizeof problem, "event.scatter config=strategy=%s", strategy);
    assert_ok(kiln_run(kiln, problem, args, ARGS, NULL));
    return download(kiln, &args[POST].tensor);
}

static void the_last_row_of_more_than_two_billion_entries(void **state) {
    enum { ROWS = 32800, COLUMNS = 131 * TARGETS };
    kiln_context *kiln = untuned();
    kiln_arg large[ARGS], alone[ARGS];
    bool *fired = scratch_memory(ROWS, 1);
    int32_t *row = scratch_memory(COLUMNS, sizeof *row);
    fired[ROWS - 1] = true;
    for (int j = 0; j < COLUMNS; j++) row[j] = j % TARGETS;
    make_args(kiln, SHAPE(KILN_BOOL, ROWS), fired, COLUMNS, large);
    make_args(kiln, SHAPE(KILN_BOOL, 1), fired, COLUMNS, alone);
    set_table(kiln, alone, row);

    /* Only that row is written, and the 31 others that the check of the layout reads. */
    char *layout = large[LAYOUT].tensor.data;
    int32_t *table = large[INDICES].tensor.data;
    uint32_t *small = download(kiln, &alone[LAYOUT].tensor);
    size_t pitch = kiln_tensor_bytes(&alone[LAYOUT].tensor) - HEADER;
    small[1] = ROWS;
    assert_ok(kiln_copy(kiln, layout, small, HEADER, NULL));
    for (int64_t i = ROWS - 1; i >= 0; i -= ROWS / 32) {
        assert_ok(
            kiln_copy(kiln, layout + HEADER + (size_t)i * pitch, small + HEADER / 4, pitch, NULL));
        assert_ok(kiln_copy(kiln, table + i * COLUMNS, row, COLUMNS * sizeof *row, NULL));
    }
    for (size_t s = 0; s < KILN_COUNT(strategies); s++) {
        const float *post = scatter(kiln, strategies[s], large);
        for (int t = 0; t < TARGETS; t++) assert_true(post[t] == 2 * 131);
    }

    large[POST].name = "grad_post", large[WEIGHT].name = "grad_weight";
    assert_ok(kiln_run(kiln, "event.weight_grad shared=true config=parts=4,block=256", large,
                       LAYOUT, NULL));
    assert_true(*(float *)download(kiln, &large[WEIGHT].tensor) == 2.0F * 131 * COLUMNS);
}

enum { FEW = 40, WIDE = 64 };

/* Every row fires, and has the target 7 once among padding. */
static int32_t *make_sevens(kiln_context *kiln, kiln_arg args[ARGS]) {
    int32_t *targets = scratch_memory((size_t)FEW * WIDE, sizeof *targets);
    for (int n = 0; n < FEW * WIDE; n++) targets[n] = n % WIDE == 0 ? 7 : -1;
    make_args(kiln, SHAPE(KILN_BOOL, FEW), memset(scratch_memory(FEW, 1), 1, FEW), WIDE, args);
    set_table(kiln, args, targets);
    return targets;
}

static void assert_only_seven(const float *post, float sum) {
    for (int t = 0; t < TARGETS; t++) assert_true(post[t] == (t == 7 ? sum : 0));
}

/* The call is made, the next one gives the message, and the one after that is clean. */
static void assert_reported(kiln_context *kiln, const char *problem, const kiln_arg *args,
                            size_t count, const char *message) {
    assert_ok(kiln_run(kiln, problem, args, count, NULL));
    assert_refused(kiln_synchronize(kiln, NULL), message);
    assert_ok(kiln_synchronize(kiln, NULL));
}

static void a_target_out_of_range_is_reported_and_skipped(void **state) {
    static const int32_t bad[] = {TARGETS, -2, INT32_MAX, INT32_MIN, 65536 + 7, TARGETS + 11};
    static const char *const scatters[] = {
        "event.scatter config=strategy=slices,slices=2,parts=1,block=256",
        "event.scatter config=strategy=mail,parts=2,block=256",
        "event.scatter config=strategy=rows"};
    kiln_context *kiln = untuned();
    kiln_arg args[ARGS];
    int32_t *targets = make_sevens(kiln, args);
    const kiln_tensor *table = &args[INDICES].tensor;
    kiln_arg pre = {"pre", upload(kiln, SHAPE(KILN_F32, FEW), NULL)};
    kiln_arg grad_post = {"grad_post", args[POST].tensor};
    kiln_arg each = {"grad_weight", upload(kiln, SHAPE(KILN_F32, FEW, WIDE), NULL)};
    kiln_arg shared = {"grad_weight", upload(kiln, SHAPE(KILN_F32, 1), NULL)};
    for (size_t n = 0; n < KILN_COUNT(bad); n++) {
        int32_t *entry = &targets[FEW * WIDE - 1 - 411 * n];
        *entry = bad[n];
        assert_ok(kiln_copy(kiln, table->data, targets, kiln_tensor_bytes(table), NULL));
        *entry = -1;
        for (size_t s = 0; s < KILN_COUNT(scatters); s++) {
            assert_reported(kiln, scatters[s], args, LAYOUT,
                            "event.scatter: indices has an entry out of range: expected -1 or a "
                            "target below n_post=500");
            assert_only_seven(download(kiln, &args[POST].tensor), 2 * FEW);
        }
        assert_reported(kiln, "event.prepare n_post=500", (kiln_arg[]){args[INDICES], args[LAYOUT]},
                        2, "event.prepare: indices");
        assert_only_seven(scatter(kiln, strategies[0], args), 2 * FEW);

        assert_reported(kiln, "event.gather",
                        (kiln_arg[]){args[WEIGHT], args[INDICES], args[POST], pre}, 4,
                        "event.gather: indices");
        const float *sums = download(kiln, &pre.tensor);
        for (int i = 0; i < FEW; i++) assert_true(sums[i] == 4 * FEW);

        assert_reported(kiln, "event.weight_grad",
                        (kiln_arg[]){args[SPIKES], args[INDICES], grad_post, each}, 4,
                        "event.weight_grad: indices");
        assert_reported(kiln, "event.weight_grad shared=true config=parts=1,block=256",
                        (kiln_arg[]){args[SPIKES], args[INDICES], grad_post, shared}, 4,
                        "event.weight_grad: indices");
        assert_true(*(float *)download(kiln, &shared.tensor) == 2 * FEW * FEW);
    }
}

static void another_tables_layout_is_reported(void **state) {
    static const char *const problems[] = {
        "event.scatter config=sorted=true,parts=1,block=256",
        "event.scatter config=sorted=true,parts=4,cluster=1,slices=2,block=256"};
    const char *message = "event.scatter: layout was not made from these indices with n_post=500";
    kiln_context *kiln = untuned();
    kiln_arg args[ARGS];
    const kiln_tensor *table = &args[INDICES].tensor, *layout = &args[LAYOUT].tensor;
    for (size_t s = 0; s < KILN_COUNT(problems); s++) {
        int32_t *targets = make_sevens(kiln, args);
        assert_ok(kiln_run(kiln, problems[s], args, ARGS, NULL));
        assert_ok(kiln_synchronize(kiln, NULL));
        for (int n = 0; n < FEW * WIDE; n += WIDE) targets[n] = 8;
        assert_ok(kiln_copy(kiln, table->data, targets, kiln_tensor_bytes(table), NULL));
        assert_reported(kiln, problems[s], args, ARGS, message);
        kiln_arg back[ARGS];
        memcpy(back, args, sizeof back);
        back[SPIKES] = (kiln_arg){"pre", upload(kiln, SHAPE(KILN_F32, FEW), NULL)};
        assert_reported(kiln, "event.gather config=sorted=true,block=256", back, ARGS,
                        "event.gather: layout was not made from these indices");

        uint32_t *header = download(kiln, layout);
        header[3] = TARGETS - 1; /* its n_post */
        for (int n = 0; n < FEW * WIDE; n += WIDE) targets[n] = 7;
        set_table(kiln, args, targets);
        assert_ok(kiln_copy(kiln, layout->data, header, HEADER, NULL));
        assert_reported(kiln, problems[s], args, ARGS, message);

        size_t bytes = kiln_tensor_bytes(layout);
        uint16_t *garbage = scratch_memory(bytes, 1);
        for (size_t n = 0; n < bytes / 2; n++)
            garbage[n] = n % 3 ? (uint16_t)(n * n % 601) : 0xffff * (n % 2);
        assert_ok(kiln_copy(kiln, layout->data, garbage, bytes, NULL));
        assert_reported(kiln, problems[s], args, ARGS, message);
        const float *post = download(kiln, &args[POST].tensor);
        for (int t = 0; t < TARGETS; t++) assert_true(isnan(post[t]) || post[t] == 0);
    }
}

static void a_row_that_does_not_ascend_or_has_grown_is_reported(void **state) {
    const char *problem =
        "event.scatter ascending=true config=sorted=true,slices=2,parts=1,block=256";
    const char *message = "event.scatter: indices is not in its layout's order";
    kiln_context *kiln = untuned();
    kiln_arg args[ARGS];
    int32_t *targets = make_sevens(kiln, args); /* whose padding comes last */
    const kiln_tensor *table = &args[INDICES].tensor;
    args[WEIGHT].tensor = upload(kiln, SHAPE(KILN_F32, FEW, WIDE), NULL);
    assert_reported(kiln, problem, args, ARGS, message);

    for (int n = 0; n < FEW * WIDE; n++) targets[n] = n % WIDE == WIDE - 1 ? 7 : -1;
    set_table(kiln, args, targets);
    assert_ok(kiln_run(kiln, problem, args, ARGS, NULL));
    assert_ok(kiln_synchronize(kiln, NULL));
    for (int column = 0; column < WIDE - 1; column++) {
        targets[column] = 3;
        assert_ok(kiln_copy(kiln, table->data, targets, kiln_tensor_bytes(table), NULL));
        assert_reported(kiln, problem, args, ARGS, message);
        targets[column] = -1;
    }
}

static void one_plan_serves_every_batch(void **state) {
    kiln_context *kiln = untuned();
    kiln_arg args[ARGS];
    make_args(kiln, SHAPE(KILN_BOOL, 3, 2), (bool[]){0, 1, 0, 0, 1, 1}, 1, args);
    set_table(kiln, args, (int32_t[]){7, 7});
    args[SPIKES].tensor.shape[0] = args[POST].tensor.shape[0] = 1;
    kiln_plan *plan = make_plan(kiln, "event.scatter", args, LAYOUT);
    assert_non_null(strstr(kiln_plan_key(plan), "B=1 n_pre=2 n_conn=1 n_post=500"));
    args[SPIKES].tensor.shape[0] = args[POST].tensor.shape[0] = 3;
    size_t bytes = 0;
    assert_ok(kiln_plan_workspace(plan, args, LAYOUT, &bytes));
    assert_ok(kiln_launch(plan, args, LAYOUT, device_memory(kiln, bytes), bytes, NULL));
    const float *post = download(kiln, &args[POST].tensor);
    for (ptrdiff_t b = 0; b < 3; b++) assert_only_seven(post + b * TARGETS, (float[]){2, 0, 4}[b]);

    args[SPIKES].tensor.rank = 1;
    assert_refused(kiln_launch(plan, args, LAYOUT, NULL, 0, NULL), "spikes");
}

struct step {
    kiln_context *kiln;
    const char *problem;
    kiln_arg args[ARGS];
};

static kiln_status take_step(void *user, kiln_stream stream) {
    const struct step *step = user;
    return kiln_run(step->kiln, step->problem, step->args, ARGS, stream);
}

static void a_graph_runs_only_when_it_is_launched(void **state) {
    struct step step = {.kiln = untuned(), .problem = "event.scatter accumulate=true"};
    kiln_graph *graph = NULL;
    make_sevens(step.kiln, step.args);
    scatter(step.kiln, "rows", step.args);
    assert_ok(kiln_graph_create(step.kiln, take_step, &step, NULL, &graph));
    for (int steps = 1; steps <= 3; steps++) {
        assert_only_seven(download(step.kiln, &step.args[POST].tensor), (float)(steps * 2 * FEW));
        assert_ok(kiln_graph_launch(graph, NULL));
    }
    kiln_graph_destroy(graph);

    step.problem = "event.scatter n_post=3";
    kiln_status status = kiln_graph_create(step.kiln, take_step, &step, NULL, &graph);
    assert_refused(status ? status : kiln_graph_launch(graph, NULL), "n_post=3");
    kiln_graph_destroy(graph);
    assert_refused(kiln_graph_create(step.kiln, NULL, NULL, NULL, &graph), "`work` is NULL");
    assert_refused(kiln_graph_launch(graph, NULL), "the graph is NULL");
}

enum { LINKS = 20 };

struct chain {
    kiln_context *kiln;
    const char *problem, *from, *to;
    kiln_arg args[ARGS];
};

/* Each link reads what the last one wrote, and overwrites what that one read. */
static kiln_status run_chain(void *user, kiln_stream stream) {
    const struct chain *chain = user;
    kiln_status status = KILN_OK;
    for (int link = 0; link < LINKS && !status; link++) {
        kiln_arg args[] = {{chain->from, chain->args[link % 2 ? POST : SPIKES].tensor},
                           {chain->to, chain->args[link % 2 ? SPIKES : POST].tensor},
                           chain->args[WEIGHT],
                           chain->args[INDICES]};
        status = kiln_run(chain->kiln, chain->problem, args, KILN_COUNT(args), stream);
    }
    return status;
}

static void a_launch_that_starts_early_sees_all_of_the_one_before(void **state) {
    struct chain chains[] = {
        {.problem = "event.scatter binary=false config=strategy=slices,slices=4,parts=1"},
        {.problem = "event.scatter binary=false config=strategy=slices,slices=4,parts=4,cluster=1"},
        {.problem = "event.scatter binary=false config=strategy=mail,slices=4,parts=2"},
        {.problem = "event.gather"},
    };
    if (strcmp(device, "cuda") != 0) skip(); /* the simulator runs one kernel at a time */
    enum { COPIES = 4 };
    int32_t next[TARGETS * COPIES];
    float first[TARGETS];
    for (int n = 0; n < TARGETS * COPIES; n++)
        next[n] = n % COPIES ? -1 : (n / COPIES + 1) % TARGETS;
    for (int t = 0; t < TARGETS; t++) first[t] = (float)t;
    kiln_context *kiln = untuned();
    for (struct chain *chain = chains; chain < chains + KILN_COUNT(chains); chain++) {
        bool gathers = strstr(chain->problem, "gather");
        chain->kiln = kiln;
        chain->from = gathers ? "post" : "spikes", chain->to = gathers ? "pre" : "post";
        make_args(kiln, SHAPE(KILN_BOOL, TARGETS), NULL, COPIES, chain->args);
        set_table(kiln, chain->args, next);
        chain->args[SPIKES].tensor = upload(kiln, SHAPE(KILN_F32, TARGETS), first);
        kiln_graph *graph = NULL;
        assert_ok(run_chain(chain, NULL));
        assert_ok(kiln_graph_create(kiln, run_chain, chain, NULL, &graph));
        assert_ok(kiln_graph_launch(graph, NULL));
        const float *last = download(kiln, &chain->args[SPIKES].tensor);
        kiln_graph_destroy(graph);
        for (int t = 0; t < TARGETS; t++) {
            int origin = (t + TARGETS + (gathers ? 2 : -2) * LINKS) % TARGETS;
            assert_true(last[t] == ldexpf(first[origin], 2 * LINKS));
        }
    }
}

int main(int argc, char **argv) {
    choose_device(argc, argv);
    const struct CMUnitTest tests[] = {
        TEST(the_last_row_of_more_than_two_billion_entries),
        TEST(a_target_out_of_range_is_reported_and_skipped),
        TEST(another_tables_layout_is_reported),
        TEST(a_row_that_does_not_ascend_or_has_grown_is_reported),
        TEST(one_plan_serves_every_batch),
        TEST(a_graph_runs_only_when_it_is_launched),
        TEST(a_launch_that_starts_early_sees_all_of_the_one_before),
    };
    struct scratch folder = {0};
    if (kiln_scratch_open(NULL, &folder)) return 1;
    snprintf(database, sizeof database, "%s/kiln.db", folder.path);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    kiln_scratch_close(&folder);
    return failed;
}
