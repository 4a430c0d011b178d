/* One program's whole life, again and again, with a driver call, an allocation or a write to the
 * database failing in each. The linker sends the library's allocations here. */
#include "tests/mock/support.h"

#include "base/system.h"
#include "runtime/device/driver.h"
#include "tunedb/tunedb.h"

#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <sqlite3.h>
#include <string.h>
#include <unistd.h>

static struct mock *mock;
static const char *database;

struct call {
    const kiln_plan *plan;
    const kiln_arg *args;
    char *memory;
};

static kiln_status launch(void *user, kiln_stream stream) {
    const struct call *call = user;
    return kiln_launch(call->plan, call->args, 2, call->memory + 2048, 1024, stream);
}

/* Tunes a key, times another with the first one's binaries, and runs both, the first from a graph
 * too. */
static kiln_status live(void) {
    static const char problem[] = "test.valley width=1";
    kiln_options options = {.size = sizeof options,
                            .database = database,
                            .op_path = "tests/ops",
                            .mode = KILN_MODE_TUNE,
                            .validate = 1,
                            .tune_seconds = 600,
                            .log = count_warnings};
    kiln_arg args[] = {{"x", SHAPE(KILN_F32, 100)}, {.name = "y"}};
    kiln_context *kiln = NULL;
    kiln_plan *plan = NULL;
    kiln_graph *graph = NULL;
    char *memory = NULL;
    kiln_status status = kiln_context_create(&options, &kiln);
    if (!status) status = kiln_infer(kiln, problem, args, 2);
    if (!status) status = kiln_malloc(kiln, 3072, (void **)&memory);
    if (!status) args[0].tensor.data = memory, args[1].tensor.data = memory + 1024;
    if (!status) status = kiln_plan_create(kiln, problem, args, 2, NULL, &plan);
    struct call call = {plan, args, memory};
    if (!status) status = launch(&call, NULL);
    if (!status) status = kiln_graph_create(kiln, launch, &call, NULL, &graph);
    long before = mock->launches;
    if (!status) status = kiln_graph_launch(graph, NULL);
    if (!status) assert_true(mock->launches > before);
    args[0].tensor.shape[0] = args[1].tensor.shape[0] = 200;
    if (!status) status = kiln_run(kiln, problem, args, 2, NULL);
    if (status) assert_true(*kiln_last_error());

    mock->failure = NULL; /* what the driver will not take back cannot be given back */
    kiln_graph_destroy(graph);
    kiln_plan_destroy(plan);
    kiln_free(kiln, memory);
    kiln_context_destroy(kiln);
    return status;
}

static int stored_winners(void) {
    struct tunedb *db = NULL;
    struct arena arena = {0};
    struct winners winners = {0};
    if (access(database, F_OK) != 0) return 0;
    assert_ok(kiln_tunedb_open(database, TUNEDB_READ, &db));
    assert_ok(kiln_tunedb_check(db));
    assert_ok(kiln_tunedb_winners(db, NULL, &arena, &winners));
    kiln_tunedb_close(db);
    kiln_arena_free(&arena);
    return winners.count;
}

/* ---- Allocations ----------------------------------------------------------------------------- */

/* Each place, which is a call stack, fails once. Lua and SQLite allocate from too many, so their
 * failures are spread evenly instead. */
enum { STACK_DEPTH = 8, PLACES = 1 << 14, SAMPLED_FAILURES = 100 };

static struct {
    pthread_mutex_t lock;
    atomic_long live, count, failing, failing_for;
    atomic_bool new_place_fails, allocations_fail;
    uintptr_t places[PLACES];
} heap = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool place_fails(void) {
    void *frames[STACK_DEPTH] = {0};
    uintptr_t place = 0;
    if (!heap.new_place_fails) return false;
    backtrace(frames, STACK_DEPTH);
    for (int i = 0; i < STACK_DEPTH; i++)
        place = (place + (uintptr_t)frames[i]) * 0x9e3779b97f4a7c15;
    pthread_mutex_lock(&heap.lock);
    size_t at = place >> 50;
    while (heap.places[at] && heap.places[at] != place) at = (at + 1) % PLACES;
    bool fails = !heap.places[at] && atomic_exchange(&heap.new_place_fails, false);
    if (fails) heap.places[at] = place;
    pthread_mutex_unlock(&heap.lock);
    return fails;
}

static bool count_fails(void) {
    long number = ++heap.count;
    return number >= heap.failing && number < heap.failing + heap.failing_for;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void *__real_realloc(void *block, size_t size), *__wrap_realloc(void *block, size_t size);
void __real_free(void *block), __wrap_free(void *block);

void *__wrap_calloc(size_t count, size_t size) {
    if (heap.allocations_fail && place_fails()) return NULL;
    heap.live++;
    return __real_calloc(count, size);
}

void *__wrap_realloc(void *block, size_t size) {
    if (count_fails()) return NULL;
    heap.live += !block;
    return __real_realloc(block, size);
}

void __wrap_free(void *block) {
    heap.live -= block != NULL;
    __real_free(block);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static sqlite3_mem_methods sqlite_heap;
static bool sqlite_counts;

static void *sqlite_malloc(int size) {
    return sqlite_counts && count_fails() ? NULL : sqlite_heap.xMalloc(size);
}

static kiln_status live_and_leak_nothing(void) {
    long before = heap.live;
    if (*database) unlink(database);
    heap.count = 0;
    warnings = 0;
    kiln_status status = live();
    assert_int_equal(heap.live, before);
    assert_int_equal(mock->live, 0);
    assert_int_equal(sqlite3_memory_used(), 0);
    return status;
}

static void each_allocation_fails_in_turn(void **state) {
    int failures = 0;
    database = scratch_path("kiln.db");
    heap.allocations_fail = true;
    do {
        heap.new_place_fails = true;
        kiln_status status = live_and_leak_nothing();
        if (status) assert_fails(status, KILN_ERROR_MEMORY, "out of host memory");
    } while (!atomic_exchange(&heap.new_place_fails, false) && ++failures);
    heap.allocations_fail = false;
    assert_true(failures > 100);
    assert_int_equal(stored_winners(), 2);
}

/* Lua tries again after collecting its garbage, so a failure must last to be seen. */
static void lua_and_sqlite_run_out_of_memory(void **state) {
    database = scratch_path("kiln.db");
    sqlite_counts = true;
    assert_ok(live_and_leak_nothing());
    long total = heap.count, seen = 0;
    for (long i = 0; i < SAMPLED_FAILURES; i++) {
        heap.failing = 1 + i * total / SAMPLED_FAILURES;
        heap.failing_for = i % 2 ? 2 : total;
        kiln_status status = live_and_leak_nothing();
        seen += status || warnings;
    }
    heap.failing_for = sqlite_counts = 0;
    assert_true(seen > SAMPLED_FAILURES / 2);
}

/* ---- The driver and the disk ----------------------------------------------------------------- */

static CUresult driver_failure;

static int fail_in_a_new_place(void) { return place_fails() ? (int)driver_failure : CUDA_SUCCESS; }

static void each_driver_call_fails_in_turn(void **state) {
    static const CUresult results[] = {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
    database = "";
    assert_ok(kiln_driver_load());
    for (size_t i = 0; i < KILN_COUNT(results); i++) {
        int failures = 0, survived = 0;
        driver_failure = results[i];
        memset(heap.places, 0, sizeof heap.places);
        do {
            mock->failure = fail_in_a_new_place;
            heap.new_place_fails = true;
            survived += live_and_leak_nothing() == KILN_OK;
        } while (!atomic_exchange(&heap.new_place_fails, false) && ++failures);
        assert_true(failures > 100);
        /* Most calls are the search's, and a search that is short of memory is given up. */
        if (driver_failure == CUDA_ERROR_OUT_OF_MEMORY) assert_true(survived > failures / 2);
    }
}

static sqlite3_syscall_ptr real_write;
static long writes_left;

static ssize_t write_until_full(int file, const void *bytes, size_t size, off_t offset) {
    if (writes_left-- > 0)
        return ((ssize_t(*)(int, const void *, size_t, off_t))real_write)(file, bytes, size,
                                                                          offset);
    errno = ENOSPC;
    return -1;
}

static void the_disk_fills_up_at_each_write(void **state) {
    sqlite3_vfs *files = sqlite3_vfs_find(NULL);
    const char *name = files->xGetSystemCall(files, "pwrite64") ? "pwrite64" : "pwrite";
    real_write = files->xGetSystemCall(files, name);
    assert_non_null(real_write);
    database = scratch_path("kiln.db");
    int stored = 0;
    for (long room = 0; stored < 2; room++) {
        writes_left = room;
        files->xSetSystemCall(files, name, (sqlite3_syscall_ptr)write_until_full);
        assert_ok(live_and_leak_nothing());
        files->xSetSystemCall(files, name, NULL);
        assert_int_equal(warnings, writes_left < 0);
        assert_true(stored_winners() >= stored);
        stored = stored_winners();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(each_driver_call_fails_in_turn),
        TEST(each_allocation_fails_in_turn),
        TEST(lua_and_sqlite_run_out_of_memory),
        TEST(the_disk_fills_up_at_each_write),
    };
    sqlite3_config(SQLITE_CONFIG_GETMALLOC, &sqlite_heap);
    sqlite3_mem_methods failing = sqlite_heap;
    failing.xMalloc = sqlite_malloc;
    sqlite3_config(SQLITE_CONFIG_MALLOC, &failing);
    mock = use_mock();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
