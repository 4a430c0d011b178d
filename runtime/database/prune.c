/* kiln_db_prune drops retired winners, answered misses, and the binaries that no winner needs. A
 * winner that this Kiln cannot judge stays, and so do all binaries, since it might need any. */
#include "runtime/database/database.h"
#include "runtime/database/standing.h"
#include "runtime/database/workload.h"
#include "runtime/launch/record.h"

struct pruning {
    struct db_call *call;
    struct tunedb *db;
    bool dry_run;
    json_t *needed, *dropped; /* a set of binaries' keys, and rows for the report */
    int unknown, binaries;
    size_t bytes;
};

static kiln_status weigh(struct pruning *pruning, const struct winner *winner,
                         struct arena *scratch) {
    struct assessment assessment;
    KILN_TRY(kiln_assess(pruning->call->context, winner, NULL, scratch, &assessment));
    for (int i = 0; i < assessment.need_count; i++)
        json_object_set_new(pruning->needed, assessment.needs[i].key.hex, json_true());
    if (assessment.need_count) {
        struct digest record =
            kiln_record_key(&assessment.binding, winner->config, &assessment.target);
        json_object_set_new(pruning->needed, record.hex, json_true());
    }
    pruning->unknown += assessment.standing == STANDING_UNKNOWN;
    if (assessment.standing != STANDING_RETIRED) return KILN_OK;
    json_array_append_new(pruning->dropped,
                          json_pack("{s:o, s:o, s:o}", "key", kiln_json_text(winner->shape.key),
                                    "device", kiln_json_text(winner->shape.device), "reason",
                                    kiln_json_text(assessment.why)));
    return pruning->dry_run ? KILN_OK : kiln_tunedb_drop_winner(pruning->db, &winner->shape);
}

/* Once the retired winners are gone. The problem may have had another key when it missed. */
static kiln_status drop_if_answered(struct pruning *pruning, const struct miss *miss,
                                    struct arena *scratch) {
    struct workload_item today = {.problem = miss->problem};
    struct winner winner;
    kiln_status status = kiln_workload_bind(pruning->call->context, scratch, &today);
    if (status) return status == KILN_ERROR_MEMORY ? status : KILN_OK;
    struct shape_key shape = {.key = today.key, .device = miss->device, .space = today.space};
    KILN_TRY(kiln_tunedb_winner(pruning->db, &shape, scratch, &winner));
    return winner.effort == EFFORT_BRIEF
               ? KILN_OK
               : kiln_tunedb_drop_miss(pruning->db, miss->key, miss->device);
}

static kiln_status drop_answered_misses(struct pruning *pruning) {
    struct misses misses;
    KILN_TRY(kiln_tunedb_misses(pruning->db, &pruning->call->arena, &misses));
    for (int i = 0; i < misses.count; i++) {
        struct arena scratch = {0};
        kiln_status status = drop_if_answered(pruning, &misses.items[i], &scratch);
        kiln_arena_free(&scratch);
        KILN_TRY(status);
    }
    return KILN_OK;
}

static kiln_status sweep(struct pruning *pruning) {
    struct db_call *call = pruning->call;
    struct winners winners;
    struct binaries binaries;
    KILN_TRY(kiln_tunedb_winners(pruning->db, NULL, &call->arena, &winners));
    KILN_TRY(kiln_tunedb_binaries(pruning->db, &call->arena, &binaries));
    for (int i = 0; i < winners.count; i++) {
        struct arena scratch = {0};
        kiln_log(call->context, KILN_LOG_PROGRESS, "winner %d of %d", i + 1, winners.count);
        kiln_status status = weigh(pruning, &winners.items[i], &scratch);
        kiln_arena_free(&scratch);
        KILN_TRY(status);
    }
    if (pruning->unknown)
        kiln_log(call->context, KILN_LOG_WARNING,
                 "no binary is dropped, as %d winners cannot be judged; put their ops on the path "
                 "(--ops)",
                 pruning->unknown);
    for (int i = 0; i < binaries.count && !pruning->unknown; i++) {
        if (json_object_get(pruning->needed, binaries.items[i].key)) continue;
        pruning->binaries++;
        pruning->bytes += binaries.items[i].size;
        if (!pruning->dry_run)
            KILN_TRY(kiln_tunedb_drop_binary(pruning->db, binaries.items[i].key));
    }
    return pruning->dry_run ? KILN_OK : drop_answered_misses(pruning);
}

/* The transaction also keeps a tuner from replacing a winner between its weighing and its end. */
static kiln_status sweep_and_compact(struct pruning *pruning) {
    KILN_TRY(kiln_tunedb_begin(pruning->db));
    KILN_TRY(kiln_tunedb_conclude(pruning->db, sweep(pruning)));
    return kiln_tunedb_compact(pruning->db);
}

static kiln_status prune(struct db_call *call, bool dry_run) {
    struct pruning pruning = {call, call->db, dry_run, json_object(), json_array(), 0, 0, 0};
    kiln_status status = dry_run ? sweep(&pruning) : sweep_and_compact(&pruning);
    if (!status)
        call->report = json_pack("{s:b, s:i, s:I, s:O}", "dry_run", dry_run, "binaries_dropped",
                                 pruning.binaries, "bytes_dropped", (json_int_t)pruning.bytes,
                                 "winners_dropped", pruning.dropped);
    json_decref(pruning.dropped);
    json_decref(pruning.needed);
    return status;
}

kiln_status kiln_db_prune(kiln_context *context, unsigned flags, kiln_report **report) {
    struct db_call call;
    bool dry_run = flags & KILN_DRY_RUN;
    kiln_status status = kiln_db_call_begin(context, dry_run ? TUNEDB_READ : TUNEDB_WRITE, &call);
    if (!status) status = kiln_expect_flags("kiln_db_prune", flags, KILN_DRY_RUN);
    return kiln_db_call_end(&call, status ? status : prune(&call, dry_run), report);
}
