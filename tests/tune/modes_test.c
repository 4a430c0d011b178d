/* Where configs come from: the modes, the databases, and the tuner's checks.
 * Devices: sim, cuda. */
#include "tests/support/support.h"

#include "base/error.h"

#include <float.h>
#include <math.h>

static const char PROBLEM[] = "test.segments T=100 S=10";

static kiln_context *in_mode(kiln_mode mode) { return open_context((kiln_options){.mode = mode}); }

static kiln_origin origin(kiln_context *kiln, const char *problem) {
    return kiln_plan_origin(make_plan(kiln, problem, NULL, 0));
}

static void a_winner_is_tuned_once(void **state) {
    kiln_context *first = in_mode(KILN_MODE_TUNE);
    kiln_plan *tuned = make_plan(first, PROBLEM, NULL, 0);
    kiln_stats before = stats_of(first);
    assert_int_equal(kiln_plan_origin(tuned), KILN_ORIGIN_TUNED);
    assert_true(before.timed >= 1);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM trials"), before.timed);
    make_plan(first, "test.segments T=65 S=16", NULL, 0);
    assert_int_equal(stats_of(first).timed, before.timed);

    for (kiln_mode mode = KILN_MODE_TUNE; mode <= KILN_MODE_FROZEN; mode++) {
        kiln_context *later = in_mode(mode);
        kiln_plan *plan = make_plan(later, PROBLEM, NULL, 0);
        assert_int_equal(kiln_plan_origin(plan), KILN_ORIGIN_DATABASE);
        assert_string_equal(kiln_plan_config(plan), kiln_plan_config(tuned));
        assert_int_equal(stats_of(later).compiled + stats_of(later).timed, 0);
    }
}

static void a_neighbouring_bucket_compiles_nothing(void **state) {
    origin(in_mode(KILN_MODE_TUNE), PROBLEM);
    kiln_context *kiln = in_mode(KILN_MODE_TUNE);
    assert_int_equal(origin(kiln, "test.segments T=200 S=20"), KILN_ORIGIN_TUNED);
    assert_int_equal(stats_of(kiln).compiled, 0);
    assert_true(stats_of(kiln).timed > 0);

    /* But they are not handed on for ever: 8 times the size is searched afresh. */
    origin(kiln, "test.segments T=400 S=40");
    origin(kiln, "test.segments T=800 S=80");
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM winners WHERE searched_scale = scale"),
                     2);

    query("kiln.db", "DELETE FROM binaries");
    assert_int_equal(origin(in_mode(KILN_MODE_TUNE), "test.segments T=1600 S=160"),
                     KILN_ORIGIN_TUNED);
}

static void nearest_never_times_and_records_its_misses(void **state) {
    kiln_context *kiln = in_mode(KILN_MODE_NEAREST);
    assert_int_equal(origin(kiln, PROBLEM), KILN_ORIGIN_DEFAULT);
    assert_int_equal(query("kiln.db", "SELECT count FROM misses WHERE problem LIKE '%T=100 S=10%'"),
                     1);
    origin(in_mode(KILN_MODE_TUNE), PROBLEM); /* whose brief search leaves the miss */
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM misses"), 1);
    query("kiln.db", "DELETE FROM misses");

    query("kiln.db", "UPDATE winners SET config = 'order=any'");
    kiln_plan *plan = make_plan(kiln, "test.segments T=100000 S=999", NULL, 0);
    assert_int_equal(kiln_plan_origin(plan), KILN_ORIGIN_NEAREST);
    assert_string_equal(kiln_plan_config(plan), "order=any");
    assert_int_equal(origin(kiln, "test.segments T=100 S=10 F=5"), KILN_ORIGIN_DEFAULT);
    assert_int_equal(stats_of(kiln).timed, 0);
}

static void frozen_fails_naming_the_key_and_runs_from_a_shipped_file(void **state) {
    kiln_plan *plan = NULL;
    kiln_context *frozen = in_mode(KILN_MODE_FROZEN);
    assert_fails(kiln_plan_create(frozen, PROBLEM, NULL, 0, NULL, &plan), KILN_ERROR_NOT_TUNED,
                 "'test.segments T=128 S=16 F=4 dtype=f32 index=i32'");
    assert_int_equal(origin(frozen, "test.segments T=0 S=0"), KILN_ORIGIN_DEFAULT);

    const char *shipped = scratch_path("what?ever#100%.db");
    origin(open_context((kiln_options){.mode = KILN_MODE_TUNE, .database = shipped}), PROBLEM);
    frozen =
        open_context((kiln_options){.mode = KILN_MODE_FROZEN, .database = "", .shipped = shipped});
    assert_int_equal(origin(frozen, PROBLEM), KILN_ORIGIN_SHIPPED);
    assert_int_equal(stats_of(frozen).compiled, 0);
    assert_int_equal(warnings, 0);
}

static void a_winner_that_no_longer_holds_is_replaced(void **state) {
    origin(in_mode(KILN_MODE_TUNE), PROBLEM);
    query("kiln.db", "UPDATE winners SET config = 'order=fixed,block=48'");
    assert_int_equal(origin(in_mode(KILN_MODE_TUNE), PROBLEM), KILN_ORIGIN_TUNED);
    assert_int_equal(origin(in_mode(KILN_MODE_FROZEN), PROBLEM), KILN_ORIGIN_DATABASE);
    query("kiln.db", "UPDATE winners SET space = 0");
    assert_int_equal(origin(in_mode(KILN_MODE_NEAREST), PROBLEM), KILN_ORIGIN_DEFAULT);
}

static void no_wrong_config_can_win(void **state) {
    kiln_context *kiln = open_context((kiln_options){.mode = KILN_MODE_TUNE, .tune_seconds = 600});
    /* These zeros would hide a fault, but the op asks to be tuned on its sample. */
    kiln_arg silent = {"x",
                       upload(kiln, SHAPE(KILN_F32, 1000), scratch_memory(1000, sizeof(float)))};
    assert_string_equal(kiln_plan_config(make_plan(kiln, "test.faulty", &silent, 1)), "fault=none");
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM trials WHERE rejection IS NOT NULL"),
                     11);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM trials WHERE finalist"), 1);
    assert_int_equal(warnings, 1);
}

/* The op's default is wrong, and it cannot be swapped for another config. */
static void a_first_answer_that_proves_wrong_serves_no_more(void **state) {
    kiln_context *kiln =
        open_context((kiln_options){.mode = KILN_MODE_BACKGROUND, .deterministic = 1});
    kiln_arg args[] = {
        {"x", upload(kiln, SHAPE(KILN_F32, 1000), scratch_memory(1000, sizeof(float)))},
        {"y", upload(kiln, SHAPE(KILN_F32, 1000), NULL)}};
    assert_ok(kiln_run(kiln, "test.faulty", args, 2, NULL));
    assert_ok(kiln_wait(kiln, NULL, NULL, NULL));
    assert_fails(kiln_run(kiln, "test.faulty", args, 2, NULL), KILN_ERROR_MISMATCH,
                 "fault=wrong has served unchecked");
    kiln_context *later =
        open_context((kiln_options){.mode = KILN_MODE_BACKGROUND, .deterministic = 1});
    assert_string_equal(kiln_plan_config(make_plan(later, "test.faulty", args, 1)), "fault=none");
}

static void it_serves_no_other_bucket_either(void **state) {
    kiln_context *kiln = in_mode(KILN_MODE_BACKGROUND);
    float ones[4096];
    for (size_t i = 0; i < KILN_COUNT(ones); i++) ones[i] = 1;
    kiln_arg args[] = {{"x", upload(kiln, SHAPE(KILN_F32, 4096), ones)},
                       {"y", upload(kiln, SHAPE(KILN_F32, 4096), NULL)}};
    static const int sizes[] = {100, 4096}; /* one that it has served, and one that is new */
    args[0].tensor.shape[0] = args[1].tensor.shape[0] = sizes[0];
    assert_ok(kiln_run(kiln, "test.faulty", args, 2, NULL));
    make_plan(kiln, "test.faulty N=600", NULL, 0);
    for (size_t i = 0; i < KILN_COUNT(sizes); i++) {
        args[0].tensor.shape[0] = args[1].tensor.shape[0] = sizes[i];
        assert_ok(kiln_run(kiln, "test.faulty", args, 2, NULL));
        assert_true(*(float *)download(kiln, &args[1].tensor) == 2);
    }
}

enum { ROWS = 200, COLUMNS = 50 };

static void assert_only_wrong_sums_fail(const char *problem, const float *x, const int32_t *width) {
    kiln_context *kiln = open_context((kiln_options){.mode = KILN_MODE_TUNE, .tune_seconds = 600});
    kiln_arg args[] = {{"x", upload(kiln, SHAPE(KILN_F32, ROWS, COLUMNS), x)},
                       {"width", upload(kiln, SHAPE(KILN_I32, ROWS), width)}};
    assert_int_equal(kiln_plan_origin(make_plan(kiln, problem, args, 2)), KILN_ORIGIN_TUNED);
    assert_int_equal(query("kiln.db", "SELECT count(*) FROM trials WHERE (rejection IS NULL) = "
                                      "(config IN ('way=forward', 'way=backward'))"),
                     4);
    query("kiln.db", "DELETE FROM trials");
    query("kiln.db", "DELETE FROM winners");
    assert_ok(kiln_synchronize(kiln, NULL));
}

static void unfit_inputs_fail_no_right_config_and_hide_no_wrong_one(void **state) {
    float *x = scratch_memory((size_t)ROWS * COLUMNS, sizeof *x);
    int32_t width[ROWS];
    for (int r = 0; r < ROWS; r++) width[r] = COLUMNS;
    for (int i = 0; i < ROWS * COLUMNS; i++) x[i] = 1 / (float)(1 + i % 31);
    assert_only_wrong_sums_fail("test.sums centered=true", x, width);

    const float spoilers[] = {NAN, INFINITY, 3e38F};
    float *row = x + 100 * COLUMNS;
    for (int i = 0; i < 3; i++) {
        row[1] = row[2] = spoilers[i];
        assert_only_wrong_sums_fail("test.sums", x, width);
    }
    row[1] = row[2] = 1;
    width[7] = COLUMNS + 1;
    assert_only_wrong_sums_fail("test.sums", x, width);

    width[7] = COLUMNS;
    for (int r = 0; r < ROWS; r++) x[r * COLUMNS + 9] = 1e6F, x[r * COLUMNS + 30] = -1e6F;
    assert_only_wrong_sums_fail("test.sums", x, width);

    for (int i = 0; i < ROWS * COLUMNS; i++) x[i] = FLT_TRUE_MIN * (float)(i % 3);
    assert_only_wrong_sums_fail("test.sums", x, width);
}

int main(int argc, char **argv) {
    choose_device(argc, argv);
    const struct CMUnitTest tests[] = {
        TEST(a_winner_is_tuned_once),
        TEST(a_neighbouring_bucket_compiles_nothing),
        TEST(nearest_never_times_and_records_its_misses),
        TEST(frozen_fails_naming_the_key_and_runs_from_a_shipped_file),
        TEST(a_winner_that_no_longer_holds_is_replaced),
        TEST(no_wrong_config_can_win),
        TEST(it_serves_no_other_bucket_either),
        TEST(a_first_answer_that_proves_wrong_serves_no_more),
        TEST(unfit_inputs_fail_no_right_config_and_hide_no_wrong_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
