/* kiln_db_export: a read-only database to ship, or text. Binaries are those of today's templates,
 * and what the database lacks is compiled, which needs no GPU. */
#include "base/files.h"
#include "generator/pool.h"
#include "runtime/database/database.h"
#include "runtime/database/output.h"
#include "runtime/database/served.h"
#include "runtime/database/standing.h"
#include "runtime/database/text.h"
#include "runtime/database/workload.h"
#include "runtime/launch/record.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A binary that has to be compiled. */
struct lack {
    struct digest key;
    struct target target;
    struct order order;
    struct lack *next;
};

struct export {
    struct db_call *call;
    struct tunedb *from, *to;
    bool with_binaries;
    struct winners winners;
    json_t *binaries; /* a set of keys */
    struct pool *pool;
    struct lack *lacks, **last;
    int compiled, stale, retired;
};

/* Takes the keys that have a winner out of the set. */
static void keep_only(struct export *export, json_t *keys) {
    struct winners *winners = &export->winners;
    int count = 0;
    for (int i = 0; i < winners->count; i++)
        if (json_object_get(keys, winners->items[i].shape.key))
            winners->items[count++] = winners->items[i];
    winners->count = count;
    for (int i = 0; i < count; i++) json_object_del(keys, winners->items[i].shape.key);
    if (json_object_size(keys))
        kiln_log(export->call->context, KILN_LOG_WARNING,
                 "%zu of the workload's keys have no winner; `kiln db verify` lists them",
                 json_object_size(keys));
}

static kiln_status choose_winners(struct export *export, const kiln_workload *workload) {
    struct db_call *call = export->call;
    KILN_TRY(kiln_tunedb_winners(export->from, NULL, &call->arena, &export->winners));
    json_t *keys = workload ? json_object() : NULL;
    for (int i = 0; workload && i < workload->count; i++)
        json_object_set_new_nocheck(keys, workload->items[i].key, json_true());
    kiln_status status =
        export->with_binaries ? kiln_add_served(call, keys, &export->winners) : KILN_OK;
    if (!status && workload) keep_only(export, keys);
    json_decref(keys);
    return status;
}

static kiln_status supply(struct export *export, const struct need *need,
                          const struct target *target, struct arena *scratch) {
    struct arena *arena = &export->call->arena;
    struct binary binary;
    if (json_object_get(export->binaries, need->key.hex)) return KILN_OK;
    json_object_set_new(export->binaries, need->key.hex, json_true());
    kiln_status status = kiln_tunedb_binary(export->from, need->key.hex, scratch, &binary);
    if (status != KILN_ERROR_MISMATCH) KILN_TRY(status);
    if (binary.bytes) return kiln_tunedb_put_binary(export->to, &binary, INFINITY);

    struct lack *lack = kiln_arena_alloc(arena, 1, sizeof *lack);
    const char *source = kiln_arena_text(arena, need->source);
    if (!lack || !source) return KILN_NO_MEMORY();
    *lack = (struct lack){.key = need->key,
                          .target = *target,
                          .order.build = {.source = source, .target = &lack->target}};
    *export->last = lack;
    export->last = &lack->next;
    kiln_pool_submit(export->pool, &lack->order);
    return KILN_OK;
}

static kiln_status add_record(struct export *export, const struct winner *winner,
                              const struct assessment *assessment, struct arena *scratch) {
    struct binary record;
    KILN_TRY(kiln_record_make(export->call->context, &assessment->binding, winner->config,
                              &assessment->target, &assessment->needs[0].key, scratch, &record));
    return record.bytes ? kiln_tunedb_put_binary(export->to, &record, INFINITY) : KILN_OK;
}

static kiln_status copy_winner(struct export *export, const struct winner *winner,
                               struct arena *scratch) {
    struct trials finalists;
    struct assessment assessment = {0};
    if (export->with_binaries)
        KILN_TRY(kiln_assess(export->call->context, winner, NULL, scratch, &assessment));
    if (assessment.standing == STANDING_UNKNOWN)
        return KILN_BAD_INPUT("cannot tell what binaries '%s' needs on %s (put its op on the path "
                              "with --ops, or choose "
                              "winners with a workload): %s",
                              winner->shape.key, winner->shape.device, assessment.why);
    export->stale += assessment.standing == STANDING_STALE;
    export->retired += assessment.standing == STANDING_RETIRED;
    if (assessment.standing == STANDING_RETIRED) return KILN_OK;
    KILN_TRY(kiln_tunedb_trials(export->from, &winner->shape, true, scratch, &finalists));
    struct winner shipped = *winner; /* a stale one goes with another binary than it was timed in */
    if (assessment.need_count) shipped.binary = assessment.needs[0].key.hex;
    KILN_TRY(kiln_tunedb_put_winner(export->to, &shipped, &finalists, false));
    for (int i = 0; i < assessment.need_count; i++)
        KILN_TRY(supply(export, &assessment.needs[i], &assessment.target, scratch));
    return assessment.need_count ? add_record(export, winner, &assessment, scratch) : KILN_OK;
}

static kiln_status copy_all(struct export *export) {
    const kiln_context *context = export->call->context;
    for (int i = 0; i < export->winners.count; i++) {
        struct arena scratch = {0};
        kiln_log(context, KILN_LOG_PROGRESS, "winner %d of %d", i + 1, export->winners.count);
        kiln_status status = copy_winner(export, &export->winners.items[i], &scratch);
        kiln_arena_free(&scratch);
        KILN_TRY(status);
    }
    for (struct lack *lack = export->lacks; lack; lack = lack->next) {
        const struct build *build = &lack->order.build;
        struct target_name target = kiln_target_name(&lack->target);
        kiln_log(context, KILN_LOG_PROGRESS, "compiling binary %d", ++export->compiled);
        KILN_TRY(kiln_pool_wait(export->pool, &lack->order));
        struct binary binary = {lack->key.hex, target.text, build->compiler, build->binary,
                                build->size};
        KILN_TRY(kiln_tunedb_put_binary(export->to, &binary, INFINITY));
    }
    if (export->stale)
        kiln_log(context, KILN_LOG_WARNING, "%d winners are stale; `kiln tune --stale` renews them",
                 export->stale);
    return KILN_OK;
}

static kiln_status write_database(struct export *export, const struct draft *draft) {
    export->last = &export->lacks;
    kiln_status status = kiln_pool_start(INFINITY, &export->pool);
    if (!status) status = kiln_tunedb_open(draft->name, TUNEDB_WRITE, &export->to);
    if (!status) status = kiln_tunedb_begin(export->to);
    if (!status) status = kiln_tunedb_conclude(export->to, copy_all(export));
    if (!status) status = kiln_tunedb_seal(export->to);
    kiln_tunedb_close(export->to);
    kiln_pool_stop(export->pool);
    for (struct lack *lack = export->lacks; lack; lack = lack->next)
        kiln_arena_free(&lack->order.build.arena);
    return status;
}

static kiln_status write_text(const struct export *export, const struct draft *draft) {
    FILE *file = fopen(draft->name, "we");
    if (!file) return KILN_FAIL(KILN_ERROR_IO, "cannot write %s", draft->path);
    kiln_status status = kiln_write_winners(file, &export->winners);
    fclose(file);
    return status;
}

static kiln_status report_text(const struct export *export) {
    char *text = NULL;
    size_t size = 0;
    FILE *file = open_memstream(&text, &size);
    if (!file) return KILN_NO_MEMORY();
    kiln_status status = kiln_write_winners(file, &export->winners);
    fclose(file);
    if (!status) export->call->report = json_pack("{s:s}", "text", text);
    free(text);
    return status;
}

static kiln_status export(struct db_call *call, const char *path, const kiln_workload *workload,
                          unsigned flags) {
    struct export export = {.call = call, .from = call->db, .with_binaries = flags & KILN_BINARIES};
    struct draft draft;
    KILN_TRY(choose_winners(&export, workload));
    if (!path) return report_text(&export);
    KILN_TRY(kiln_draft_open(path, &draft));
    export.binaries = json_object();
    kiln_status status = flags & KILN_TEXT
                             ? kiln_draft_close(&draft, 0666, write_text(&export, &draft))
                             : kiln_draft_close(&draft, 0444, write_database(&export, &draft));
    if (!status)
        call->report = json_pack(
            "{s:o, s:i, s:i, s:i, s:i}", "exported_to", kiln_json_text(path), "winners",
            export.winners.count - export.retired, "retired_left_out", export.retired, "binaries",
            (int)json_object_size(export.binaries), "compiled", export.compiled);
    json_decref(export.binaries);
    return status;
}

static kiln_status check_request(const kiln_context *context, const char *path,
                                 const kiln_workload *workload, unsigned flags) {
    const char *source = workload ? workload->path : NULL;
    KILN_TRY(kiln_expect_flags("kiln_db_export", flags, KILN_BINARIES | KILN_TEXT | KILN_FORCE));
    if (!context) return KILN_BAD_INPUT("the context is NULL");
    if (path ? !*path : !(flags & KILN_TEXT))
        return KILN_BAD_INPUT("an export needs a file to write, or to be text (--text)");
    if (flags & KILN_TEXT && flags & KILN_BINARIES)
        return KILN_BAD_INPUT("text cannot hold binaries");
    if (!path) return KILN_OK;
    if (source && kiln_same_file(path, strcmp(source, "-") == 0 ? "/dev/stdin" : source))
        return KILN_BAD_INPUT("%s is the workload; write to another file", path);
    return kiln_check_output(context, path, flags & KILN_TEXT ? FILE_WINNERS : FILE_EXPORT,
                             flags & KILN_FORCE);
}

kiln_status kiln_db_export(kiln_context *context, const char *path, const kiln_workload *workload,
                           unsigned flags, kiln_report **report) {
    struct db_call call = {0};
    const char *extension = path ? strrchr(path, '.') : NULL;
    if (extension && (!strcasecmp(extension, ".json") || !strcasecmp(extension, ".txt")))
        flags |= KILN_TEXT;
    kiln_status status = check_request(context, path, workload, flags);
    if (!status) status = kiln_db_call_begin(context, TUNEDB_READ, &call);
    return kiln_db_call_end(&call, status ? status : export(&call, path, workload, flags), report);
}
