/* The kiln command: its subcommands, their options and their help. */
#include "cli/cli.h"
#include "runtime/options.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const struct flag {
    char code;
    const char *name, *value, *help;
} flags[] = {
    {'i', "in", "FILE", "a .safetensors file of inputs, or NAME=FILE.npy; may be repeated"},
    {'o', "out", "FILE", "the .safetensors file to write"},
    {'w', "want", "A,B", "optional outputs to compute too"},
    {'d', "device", "NAME", "cuda (the default), cuda:N, cpu, sim or sim:sm_80"},
    {'a', "arch", "SM", "the architecture; sm_90a by default"},
    {'c', "config", "K=V,...", "fix some or all of the knobs"},
    {'l', "lines", NULL, "keep the #line marks that point into the templates"},
    {'s', "sample", "N", "check N configs from across the space"},
    {'A', "all-configs", NULL, "check every legal config"},
    {'b', "budget", "SECONDS", "when to stop trying further configs"},
    {'r', "repeat", "N", "samples to take; 30 by default"},
    {'m', "mode", "MODE", "on a miss: tune, nearest or frozen ($KILN_MODE)"},
    {'D', "db", "FILE", "the database ($KILN_DB); \"\" for none"},
    {'t', "deterministic", NULL, "rule out configs whose bits may vary"},
    {'O', "ops", "DIR", "a folder of further ops ($KILN_OP_PATH); may be repeated"},
    {'j', "json", NULL, "print the result as JSON"},
    {'v', "verbose", NULL, "say what is being decided"},
    {'h', "help", NULL, "print this"},
};

#define COMMON "Ojvh"
#define PROBLEM "OP [name=value ...]"

static const struct command {
    const char *name, *words, *flags, *help;
    subcommand *run;
} commands[] = {
    {"ops", "[OP]", COMMON, "List the ops, or one op's tensors, attributes and knobs", cli_ops},
    {"emit", PROBLEM, "aclt" COMMON, "Print a config's CUDA source", cli_emit},
    {"compile", PROBLEM, "act" COMMON, "Compile a config and report its resources", cli_compile},
    {"run", PROBLEM, "iowdcbmDt" COMMON, "Run an op on tensors from files", cli_run},
    {"check", PROBLEM, "idcsADt" COMMON, "Compare configs with the reference", cli_check},
    {"tune", PROBLEM, "idcbDt" COMMON, "Search for the fastest config and store it", cli_tune},
    {"bench", PROBLEM, "idcbrmDt" COMMON, "Time a problem against its roofline", cli_bench},
    {"db", "list", "Djh", "List the stored winners and misses", cli_db},
    {"doctor", "", "Djh", "Say what was found on this machine, and what is missing", cli_doctor},
};

static void print_overview(FILE *to) {
    fputs("Kiln generates, tunes and runs GPU kernels.\n\n"
          "usage: kiln SUBCOMMAND [OP] [name=value ...] [options]\n\n",
          to);
    for (size_t i = 0; i < KILN_COUNT(commands); i++)
        fprintf(to, "  %-8s %s\n", commands[i].name, commands[i].help);
    fputs("\nname=value sets a dimension, an attribute, dtype, or optional tensors (with=bias):\n"
          "  kiln tune conv.forward N=100000 Ci=128 Co=128 dtype=f16 with=bias\n\n"
          "`kiln SUBCOMMAND --help` lists its options. `kiln --version` gives the version.\n",
          to);
}

static void print_help(const struct command *command) {
    printf("%s.\n\nusage: kiln %s %s [options]\n\n", command->help, command->name, command->words);
    for (const struct flag *flag = flags; flag < flags + KILN_COUNT(flags); flag++)
        if (strchr(command->flags, flag->code))
            printf("  --%s %-*s %s\n", flag->name, 15 - (int)strlen(flag->name),
                   flag->value ? flag->value : "", flag->help);
}

/* Adds a word to the problem. The shell has taken the quotes off a value, so they go back on. */
static kiln_status add_word(struct invocation *call, const char *word) {
    size_t name = strcspn(word, "= \t\n");
    char *quoted = kiln_arena_alloc(&call->arena, strlen(word) + 2, 2), *to = quoted;
    if (!quoted) return KILN_NO_MEMORY();
    bool quote = call->problem && word[name] == '=' && strpbrk(word, " \t\n\r\"");
    for (size_t i = 0; word[i]; i++) {
        if (quote && i > name && strchr("\"\\", word[i])) *to++ = '\\';
        *to++ = word[i];
        if (quote && i == name) *to++ = '"';
    }
    if (quote) *to = '"';
    call->problem =
        call->problem ? kiln_arena_format(&call->arena, "%s %s", call->problem, quoted) : quoted;
    return call->problem ? KILN_OK : KILN_NO_MEMORY();
}

static kiln_status read_positive(const char *flag, const char *text, double *value) {
    char *end = NULL;
    *value = strtod(text, &end);
    if (!*end && *value > 0 && *value <= 1e6) return KILN_OK;
    return KILN_BAD_INPUT("--%s is '%s'; expected a number above 0, up to 1000000", flag, text);
}

static kiln_status read_count(const char *flag, const char *text, int *count) {
    double value = 0;
    KILN_TRY(read_positive(flag, text, &value));
    *count = (int)value;
    return *count == value ? KILN_OK : KILN_BAD_INPUT("--%s must be a whole number", flag);
}

/* Appends to a list in a string. */
static kiln_status extend(struct invocation *call, const char **list, char mark, const char *item) {
    *list = *list ? kiln_arena_format(&call->arena, "%s%c%s", *list, mark, item) : item;
    return *list ? KILN_OK : KILN_NO_MEMORY();
}

/* The values of the flags that may be repeated and hold lists, joined by commas. */
struct lists {
    const char *config, *want;
};

static kiln_status apply(struct invocation *call, const struct flag *flag, const char *value,
                         struct lists *lists) {
    const char **input = call->inputs;
    switch (flag->code) {
    case 'i':
        while (*input) input++;
        *input = value;
        break;
    case 'o': call->output = value; break;
    case 'w': return extend(call, &lists->want, ',', value);
    case 'd': call->options.device = value; break;
    case 'a': call->arch = value; break;
    case 'c': return extend(call, &lists->config, ',', value);
    case 'l': call->lines = true; break;
    case 's': return read_count(flag->name, value, &call->sample);
    case 'A': call->all_configs = true; break;
    case 'b': return read_positive(flag->name, value, &call->budget);
    case 'r': return read_count(flag->name, value, &call->repeat);
    case 'm': return kiln_parse_mode(value, &call->options.mode);
    case 'D': call->options.database = value; break;
    case 't': call->options.deterministic = true; break;
    case 'O': return extend(call, &call->options.op_path, ':', value);
    case 'j': call->json = true; break;
    case 'v': call->verbose = true; break;
    default: break;
    }
    return KILN_OK;
}

/* `argv[0]` is the subcommand. */
static kiln_status parse(const struct command *command, int argc, char **argv,
                         struct invocation *call, bool *help) {
    struct option known[KILN_COUNT(flags) + 1] = {{0}};
    for (size_t i = 0, count = 0; i < KILN_COUNT(flags); i++)
        if (strchr(command->flags, flags[i].code))
            known[count++] =
                (struct option){flags[i].name, flags[i].value != NULL, NULL, flags[i].code};
    call->inputs = kiln_arena_alloc(&call->arena, (size_t)argc, sizeof *call->inputs);
    if (!call->inputs) return KILN_NO_MEMORY();

    struct lists lists = {0};
    for (int code, at = 1; (code = getopt_long(argc, argv, "-:h", known, NULL)) != -1;
         at = optind) {
        if (code == ':') return KILN_BAD_INPUT("%s needs a value", argv[at]);
        if (code == '?')
            return KILN_BAD_INPUT("%s has no option %s; see `kiln %s --help`", command->name,
                                  argv[at], command->name);
        if (code == 1) KILN_TRY(add_word(call, optarg));
        *help |= code == 'h';
        for (const struct flag *flag = flags; flag < flags + KILN_COUNT(flags); flag++)
            if (flag->code == code) KILN_TRY(apply(call, flag, optarg, &lists));
    }
    for (; optind < argc; optind++) KILN_TRY(add_word(call, argv[optind]));
    if (*help) return KILN_OK;
    if (!call->problem && strcmp(command->words, PROBLEM) == 0)
        return KILN_BAD_INPUT("%s needs an op; `kiln ops` lists them", command->name);
    call->wanted = kiln_arena_split(&call->arena, lists.want ? lists.want : "", ", ");
    if (!call->wanted) return KILN_NO_MEMORY();
    if (!lists.config) return KILN_OK;
    const char *setting = kiln_arena_format(&call->arena, "config=%s", lists.config);
    return setting ? add_word(call, setting) : KILN_NO_MEMORY();
}

static kiln_status perform(const struct command *command, int argc, char **argv,
                           struct invocation *call) {
    bool help = false;
    KILN_TRY(parse(command, argc, argv, call, &help));
    if (help) {
        print_help(command);
        return KILN_OK;
    }
    call->options.tune_seconds = call->budget;
    KILN_TRY(kiln_context_create(&call->options, &call->context));
    json_t *report = NULL;
    kiln_status status = command->run(call, &report);
    if (report) cli_print(report, call->json);
    json_decref(report);
    return status;
}

static kiln_status dispatch(int argc, char **argv, struct invocation *call) {
    const char *name = argv[0];
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        print_overview(stdout);
        return KILN_OK;
    }
    if (!strcmp(name, "--version")) {
        printf("kiln %s\n", kiln_version());
        return KILN_OK;
    }
    for (size_t i = 0; i < KILN_COUNT(commands); i++)
        if (strcasecmp(name, commands[i].name) == 0) return perform(&commands[i], argc, argv, call);
    return KILN_BAD_INPUT("unknown subcommand '%s'; `kiln --help` lists them", name);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_overview(stderr);
        return 2;
    }
    struct invocation call = {
        .options = {
            .size = sizeof call.options, .validate = true, .log = cli_log, .log_user = &call}};
    kiln_status status = dispatch(argc - 1, argv + 1, &call);
    if ((fflush(stdout) != 0 || ferror(stdout)) && !status)
        status = KILN_FAIL(KILN_ERROR_IO, "cannot write the result: %s", strerror(errno));
    cli_clear_progress();
    if (status) fprintf(stderr, "kiln: %s\n", kiln_last_error());
    kiln_context_destroy(call.context);
    kiln_arena_free(&call.arena);
    return status == KILN_OK ? 0 : status == KILN_ERROR_INPUT ? 2 : 1;
}
