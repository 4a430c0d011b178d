/* kiln_wait: the pending tuning, done now, and a report of all that the program has needed. */
#include "base/report.h"
#include "base/system.h"
#include "runtime/backlog.h"
#include "runtime/tune/offline.h"

/* A row for each key, in the order of their first calls. */
static json_t *make_report(const struct device_scope *scope, double seconds) {
    json_t *rows = json_array();
    pthread_mutex_lock(&scope->context->lock);
    for (const struct solution *first = scope->device->solutions; first; first = first->next) {
        const struct solution *last = kiln_solution_latest(first);
        if (!first->problem) continue;
        json_array_insert_new(
            rows, 0,
            json_pack("{s:o, s:o, s:o, s:s, s:o, s:o}", "key", kiln_json_text(first->key),
                      "problem", kiln_json_text(first->problem), "config",
                      kiln_json_text(last->config), "origin", kiln_origin_name(last->origin),
                      "default_microseconds", kiln_json_measure(last->untuned_microseconds),
                      "microseconds", kiln_json_measure(last->microseconds)));
    }
    pthread_mutex_unlock(&scope->context->lock);
    return json_pack("{s:o, s:i, s:f, s:o}", "device", kiln_json_text(scope->device->model), "left",
                     kiln_backlog_count(scope), "seconds", seconds, "problems", rows);
}

static kiln_status wait_in(const struct device_scope *scope, const kiln_tune_options *options,
                           json_t **report) {
    double began = kiln_now();
    kiln_tune_options settled;
    bool capturing = false;
    KILN_TRY(kiln_tune_options_settle(options, 0, &settled));
    if (settled.effort == KILN_EFFORT_EXHAUSTIVE || settled.shards > 1)
        return KILN_BAD_INPUT("kiln_wait takes no shards, and no effort beyond normal");
    KILN_TRY(scope->device->ops->capturing(scope->stream, &capturing));
    if (capturing)
        return KILN_BAD_INPUT("kiln_wait cannot tune in a stream that is being captured");
    kiln_status status = kiln_backlog_finish(scope, &settled);
    *report = make_report(scope, kiln_now() - began);
    return status;
}

kiln_status kiln_wait(kiln_context *context, const kiln_tune_options *options, kiln_stream stream,
                      kiln_report **report) {
    struct device_scope scope;
    json_t *json = NULL;
    kiln_status status = kiln_enter(context, stream, &scope);
    if (!status) status = wait_in(&scope, options, &json);
    return kiln_report_finish(kiln_leave(&scope, status), json, report);
}
