/* kiln_db_verify: whether a file is sound, and would serve a workload in the frozen mode. */
#include "runtime/database/database.h"
#include "runtime/database/standing.h"
#include "runtime/database/workload.h"

#include <string.h>

struct audit {
    struct db_call *call;
    struct tunedb *db;
    bool binaries; /* a winner must have them */
    bool has_workload;
    json_t *intact; /* the keys of the binaries that match their checksums */
    json_t *faults;
    int checked, stale, retired;
};

static void add_fault(struct audit *audit, const struct shape_key *shape, int line,
                      const char *reason) {
    json_array_append_new(audit->faults, json_pack("{s:o, s:o, s:o, s:o}", "line",
                                                   line ? json_integer(line) : json_null(), "key",
                                                   kiln_json_text(shape->key), "device",
                                                   kiln_json_text(shape->device), "reason",
                                                   kiln_json_text(reason)));
}

static kiln_status check_binaries(struct audit *audit) {
    struct binaries binaries;
    KILN_TRY(kiln_tunedb_binaries(audit->db, &audit->call->arena, &binaries));
    audit->binaries |= binaries.count > 0;
    for (int i = 0; i < binaries.count; i++) {
        struct arena scratch = {0};
        struct binary binary;
        const char *key = binaries.items[i].key;
        kiln_status status = kiln_tunedb_binary(audit->db, key, &scratch, &binary);
        kiln_arena_free(&scratch);
        if (!status)
            json_object_set_new_nocheck(audit->intact, key, json_true());
        else if (status == KILN_ERROR_MISMATCH)
            add_fault(audit, &(struct shape_key){0}, 0, kiln_last_error());
        else
            return status;
    }
    return KILN_OK;
}

/* `target` is NULL for the stored one. */
static kiln_status check_winner(struct audit *audit, const struct winner *winner,
                                const struct target *target, int line) {
    struct arena scratch = {0};
    struct assessment assessment;
    kiln_status status = kiln_assess(audit->call->context, winner, target, &scratch, &assessment);
    bool harmless = assessment.standing == STANDING_RETIRED && !audit->has_workload;
    const char *reason = harmless ? NULL : assessment.why;
    audit->retired += harmless;
    for (int i = 0; audit->binaries && i < assessment.need_count; i++)
        if (!json_object_get(audit->intact, assessment.needs[i].key.hex))
            reason = "a binary is missing, so it needs a compiler";
    if (!status && reason) add_fault(audit, &winner->shape, line, reason);
    audit->stale += assessment.standing == STANDING_STALE;
    kiln_arena_free(&scratch);
    return status;
}

static kiln_status check_workload(struct audit *audit, const kiln_workload *workload,
                                  const char *model, const struct target *target) {
    for (int i = 0; i < workload->count; i++) {
        const struct workload_item *item = &workload->items[i];
        struct shape_key shape = {.key = item->key, .device = model, .space = item->space};
        struct winner winner = {0};
        kiln_log(audit->call->context, KILN_LOG_PROGRESS, "checking key %d", ++audit->checked);
        if (model) KILN_TRY(kiln_tunedb_winner(audit->db, &shape, &audit->call->arena, &winner));
        if (winner.config)
            KILN_TRY(check_winner(audit, &winner, target, item->line));
        else
            add_fault(audit, &shape, item->line, "there is no winner");
    }
    return KILN_OK;
}

/* On the context's device if `here`, or else on each that the file has any winner for. */
static kiln_status check_all(struct audit *audit, const kiln_workload *workload, bool here) {
    struct db_call *call = audit->call;
    struct device device = {0};
    struct winners winners;
    if (here && call->context->choice.kind == DEVICE_CPU)
        return KILN_BAD_INPUT("the cpu device has nothing to tune");
    if (here) KILN_TRY(kiln_describe_device(&call->context->choice, &device));
    KILN_TRY(kiln_tunedb_check(audit->db));
    KILN_TRY(check_binaries(audit));
    if (here && workload->count)
        return check_workload(audit, workload, device.model, &device.target);
    KILN_TRY(kiln_tunedb_winners(audit->db, NULL, &call->arena, &winners));
    if (!winners.count) return check_workload(audit, workload, NULL, NULL);
    for (const struct winner *w = winners.items; w < winners.items + winners.count; w++) {
        if (w == winners.items || strcmp(w->shape.device, w[-1].shape.device) != 0)
            KILN_TRY(check_workload(audit, workload, w->shape.device, NULL));
        if (workload->count || (here && strcmp(w->shape.device, device.model) != 0)) continue;
        kiln_log(call->context, KILN_LOG_PROGRESS, "checking key %d", ++audit->checked);
        KILN_TRY(check_winner(audit, w, here ? &device.target : NULL, 0));
    }
    return KILN_OK;
}

static kiln_status verify(struct db_call *call, const kiln_workload *workload, unsigned flags) {
    const kiln_options *options = &call->context->options;
    bool here = flags & KILN_THIS_DEVICE;
    KILN_TRY(kiln_expect_flags("kiln_db_verify", flags, KILN_BINARIES | KILN_THIS_DEVICE));
    struct audit audit = {.call = call,
                          .db = call->db,
                          .binaries = flags & KILN_BINARIES,
                          .has_workload = workload->count > 0,
                          .intact = json_object(),
                          .faults = json_array()};
    kiln_status status = check_all(&audit, workload, here);
    if (audit.checked == audit.retired)
        add_fault(&audit, &(struct shape_key){.device = here ? options->device : NULL}, 0,
                  "there are no winners");
    if (!status)
        call->report = json_pack("{s:i, s:i, s:i, s:b, s:O}", "checked", audit.checked, "stale",
                                 audit.stale, "retired", audit.retired, "binaries_checked",
                                 audit.binaries, "faults", audit.faults);
    size_t faults = json_array_size(audit.faults);
    json_decref(audit.faults);
    json_decref(audit.intact);
    if (status || !faults) return status;
    return KILN_FAIL(KILN_ERROR_NOT_TUNED, "%s has %zu fault%s", options->database, faults,
                     faults == 1 ? "" : "s");
}

kiln_status kiln_db_verify(kiln_context *context, const kiln_workload *workload, unsigned flags,
                           kiln_report **report) {
    static const kiln_workload none;
    struct db_call call;
    kiln_status status = kiln_db_call_begin(context, TUNEDB_READ, &call);
    if (!status) status = verify(&call, workload ? workload : &none, flags);
    return kiln_db_call_end(&call, status, report);
}
