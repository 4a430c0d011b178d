/* A workload is a problem a line, with lists and ranges. A # that starts a word outside quotes
 * starts a comment. Every line is expanded before any is bound, so that too much is refused at
 * once.
 */
#include "cli/cli.h"
#include "cli/formats.h"

#include <ctype.h>
#include <string.h>

enum { MAX_FILE = 16 << 20, MAX_PROBLEMS = 100000, MAX_PROBLEM_BYTES = 64 << 20 };

struct reading {
    struct invocation *call;
    const char *name;
    struct workload *workload;
    size_t bytes;
};

static kiln_status at_line(const struct reading *reading, int line, kiln_status status) {
    if (!status || !line) return status;
    return KILN_FAIL(status, "%s, line %d: %s", reading->name, line, kiln_last_error());
}

static kiln_status add_pattern(struct reading *reading, const char *pattern, int line) {
    struct workload *workload = reading->workload;
    struct problems problems;
    KILN_TRY(kiln_generate_problems(reading->call->context->generator, pattern,
                                    MAX_PROBLEMS - workload->count, &reading->call->arena,
                                    &problems));
    for (int i = 0; i < problems.count; i++) {
        workload->items[workload->count++] =
            (struct demand){.problem = problems.items[i], .line = line};
        reading->bytes += strlen(problems.items[i]);
    }
    if (reading->bytes <= MAX_PROBLEM_BYTES) return KILN_OK;
    return KILN_BAD_INPUT("the problems take more than %d MiB", MAX_PROBLEM_BYTES >> 20);
}

static kiln_status describe(struct invocation *call, struct demand *demand, struct arena *scratch) {
    struct binding binding;
    KILN_TRY(kiln_bind(call->context, demand->problem, NULL, 0, 0, scratch, &binding));
    if (binding.empty)
        return KILN_BAD_INPUT("%s has a dimension of 0, so there is nothing to time",
                              binding.problem);
    if (binding.config) KILN_TRY(kiln_check_pins(call->context->generator, &binding));
    demand->key = kiln_arena_text(&call->arena, binding.key);
    demand->space = binding.space_version;
    demand->pins = binding.config ? kiln_arena_text(&call->arena, binding.config) : "";
    return demand->key && demand->pins ? KILN_OK : KILN_NO_MEMORY();
}

kiln_status cli_bind_demand(struct invocation *call, struct demand *demand) {
    struct arena scratch = {0};
    kiln_status status = describe(call, demand, &scratch);
    kiln_arena_free(&scratch);
    return status;
}

/* Of the demands with one key, the first stays. */
static kiln_status bind_all(struct reading *reading) {
    struct workload *workload = reading->workload;
    json_t *seen = json_object();
    kiln_status status = KILN_OK;
    int count = workload->count;
    workload->count = 0;
    for (int i = 0; !status && i < count; i++) {
        struct demand demand = workload->items[i];
        status = at_line(reading, demand.line, cli_bind_demand(reading->call, &demand));
        if (status || json_object_get(seen, demand.key)) continue;
        json_object_set_new_nocheck(seen, demand.key, json_true());
        workload->items[workload->count++] = demand;
    }
    json_decref(seen);
    return status;
}

static kiln_status start(struct reading *reading) {
    *reading->workload = (struct workload){
        kiln_arena_alloc(&reading->call->arena, MAX_PROBLEMS, sizeof(struct demand)), 0};
    return reading->workload->items ? KILN_OK : KILN_NO_MEMORY();
}

static void cut_comment(char *line) {
    bool quoted = false;
    for (char *c = line; *c; c++) {
        if (!quoted && *c == '#' && (c == line || isspace((unsigned char)c[-1]))) {
            *c = '\0';
            return;
        }
        if (quoted && *c == '\\' && c[1])
            c++;
        else if (*c == '"')
            quoted = !quoted && c > line && c[-1] == '=';
    }
}

kiln_status cli_read_workload(struct invocation *call, const char *name, char *text, size_t size,
                              struct workload *workload) {
    struct reading reading = {.call = call, .name = name, .workload = workload};
    if (strlen(text) != size)
        return KILN_BAD_INPUT("%s holds a NUL byte. If it is UTF-16, save it as UTF-8", name);
    KILN_TRY(start(&reading));
    for (int number = 1; *text; number++) {
        char *line = text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0);
        char *end = line + strcspn(line, "\r\n");
        text = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        *end = '\0';
        cut_comment(line);
        if (line[strspn(line, " \t\f\v")])
            KILN_TRY(at_line(&reading, number, add_pattern(&reading, line, number)));
    }
    return workload->count ? bind_all(&reading) : KILN_BAD_INPUT("%s holds no problem", name);
}

kiln_status cli_given_workload(struct invocation *call, struct workload *workload) {
    struct reading reading = {.call = call, .workload = workload};
    char *text = NULL;
    size_t size = 0;
    if (call->workload && call->problem)
        return KILN_BAD_INPUT("give --workload or a problem, not both: found '%s'", call->problem);
    if (call->workload) {
        KILN_TRY(cli_read_text(call->workload, MAX_FILE, &call->arena, &text, &size));
        return cli_read_workload(call, call->workload, text, size, workload);
    }
    KILN_TRY(start(&reading));
    if (call->problem) KILN_TRY(add_pattern(&reading, call->problem, 0));
    return bind_all(&reading);
}
