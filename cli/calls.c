/* The subcommands that are one call of the library. */
#include "cli/inputs.h"

#include <limits.h>
#include <string.h>

enum { TRIALS_SHOWN = 8 };

kiln_status cli_take_report(kiln_status status, kiln_report **from, json_t **report) {
    *report = *from ? json_loads(kiln_report_json(*from), 0, NULL) : NULL;
    kiln_report_destroy(*from);
    return status || *report ? status : KILN_NO_MEMORY();
}

kiln_status cli_workload(const struct invocation *call, kiln_workload **workload) {
    *workload = NULL;
    if (call->workload && call->problem)
        return KILN_BAD_INPUT("give --workload or a problem, not both: found '%s'", call->problem);
    if (call->workload) return kiln_workload_read(call->context, call->workload, workload);
    return call->problem ? kiln_workload_create(call->context, &call->problem, 1, workload)
                         : KILN_OK;
}

void cli_shorten_trials(const struct invocation *call, json_t *trials) {
    for (size_t i = json_array_size(trials); i > TRIALS_SHOWN && !call->json && !call->verbose; i--)
        if (!cli_field(json_array_get(trials, i - 1), "rejection"))
            json_array_remove(trials, i - 1);
}

kiln_status cli_ops(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    return cli_take_report(kiln_ops(call->context, call->problem, &got), &got, report);
}

kiln_status cli_emit(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    KILN_TRY(kiln_emit(call->context, call->problem, call->arch, call->flags, &got));
    if (call->json) return cli_take_report(KILN_OK, &got, report);
    const char *config = kiln_report_text(got, "config");
    printf("// For %s%s%s\n", kiln_report_text(got, "arch"), *config ? ", with " : "", config);
    cli_put_plainly(stdout, kiln_report_text(got, "source"), "\n\t");
    kiln_report_destroy(got);
    return KILN_OK;
}

kiln_status cli_compile(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    return cli_take_report(kiln_compile(call->context, call->problem, call->arch, &got), &got,
                           report);
}

kiln_status cli_doctor(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    return cli_take_report(kiln_doctor(call->context, &got), &got, report);
}

kiln_status cli_check(struct invocation *call, json_t **report) {
    if (call->all_configs && call->sample)
        return KILN_BAD_INPUT("give --sample or --all-configs, not both");
    int configs = call->all_configs ? INT_MAX : call->sample ? call->sample : 1;
    kiln_report *got = NULL;
    struct inputs in;
    kiln_status status = cli_inputs_read(call, &in);
    if (!status) status = cli_inputs_upload(&in);
    if (!status)
        status = kiln_check(call->context, call->problem, in.args, in.count, configs, NULL, &got);
    cli_inputs_free(&in);
    return cli_take_report(status, &got, report);
}

kiln_status cli_bench(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    struct inputs in;
    kiln_status status = cli_inputs_read(call, &in);
    if (!status) status = cli_check_budget(call);
    if (!status) status = cli_inputs_upload(&in);
    if (!status)
        status =
            kiln_bench(call->context, call->problem, in.args, in.count, call->repeat, NULL, &got);
    cli_inputs_free(&in);
    return cli_take_report(status, &got, report);
}

/* ---- kiln db --------------------------------------------------------------------------------- */

kiln_status cli_db_list(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    return cli_take_report(kiln_db_list(call->context, &got), &got, report);
}

kiln_status cli_db_show(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    kiln_status status =
        cli_take_report(kiln_db_show(call->context, call->problem, &got), &got, report);
    const json_t *winners = json_object_get(*report, "winners");
    for (size_t i = 0; i < json_array_size(winners); i++)
        cli_shorten_trials(call, json_object_get(json_array_get(winners, i), "runners_up"));
    return status;
}

kiln_status cli_db_merge(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    size_t count = 0;
    while (call->words[count]) count++;
    return cli_take_report(kiln_db_merge(call->context, call->words, count, call->flags, &got),
                           &got, report);
}

kiln_status cli_db_import(struct invocation *call, json_t **report) {
    call->flags |= KILN_FORCE;
    return cli_db_merge(call, report);
}

kiln_status cli_db_export(struct invocation *call, json_t **report) {
    if (call->words[0] && (call->output || call->words[1]))
        return KILN_BAD_INPUT("db export writes one file; name the database to read with --db");
    const char *path = call->words[0] ? call->words[0] : call->output;
    if (path && strcmp(path, "-") == 0)
        return KILN_BAD_INPUT("to print the winners, give --text and no file");
    if (call->flags & KILN_FORCE && !path)
        return KILN_BAD_INPUT("--force has no effect without a file to write");
    if (call->options.deterministic && !call->workload)
        return KILN_BAD_INPUT("--deterministic has no effect without --workload");
    kiln_workload *workload = NULL;
    kiln_report *got = NULL;
    call->problem = NULL;
    KILN_TRY(cli_workload(call, &workload));
    kiln_status status = kiln_db_export(call->context, path, workload, call->flags, &got);
    kiln_workload_destroy(workload);
    if (path || status) return cli_take_report(status, &got, report);
    fputs(kiln_report_text(got, "text"), stdout);
    kiln_report_destroy(got);
    return KILN_OK;
}

kiln_status cli_db_verify(struct invocation *call, json_t **report) {
    if (call->options.deterministic && !call->workload && !call->problem)
        return KILN_BAD_INPUT("--deterministic has no effect without --workload or a problem");
    kiln_workload *workload = NULL;
    kiln_report *got = NULL;
    KILN_TRY(cli_workload(call, &workload));
    kiln_status status = kiln_db_verify(call->context, workload, call->flags, &got);
    kiln_workload_destroy(workload);
    return cli_take_report(status, &got, report);
}

kiln_status cli_db_prune(struct invocation *call, json_t **report) {
    kiln_report *got = NULL;
    return cli_take_report(kiln_db_prune(call->context, call->flags, &got), &got, report);
}
