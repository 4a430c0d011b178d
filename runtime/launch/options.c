#include "runtime/launch/options.h"

#include "base/system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static const double DEFAULT_TUNE_SECONDS = 2;
static const char DEFAULT_BINARY_MIB[] = "256";

static const char *const mode_names[] = {"default", "tune", "nearest", "frozen", "background"};

const char *kiln_mode_name(kiln_mode mode) { return mode_names[mode]; }

kiln_status kiln_parse_mode(const char *text, kiln_mode *mode) {
    if (!text || !mode) return KILN_BAD_INPUT("kiln_parse_mode: a pointer is NULL");
    for (*mode = KILN_MODE_TUNE; *mode <= KILN_MODE_BACKGROUND; ++*mode)
        if (strcasecmp(text, mode_names[*mode]) == 0) return KILN_OK;
    return KILN_BAD_INPUT("unknown mode '%s'; expected tune, nearest, frozen or background", text);
}

/* A shorter struct is an earlier release's. A longer one is fine if it asks for nothing new. */
static kiln_status copy_options(const kiln_options *given, kiln_options *options) {
    *options = (kiln_options){0};
    if (!given) return KILN_OK;
    if (given->size < offsetof(kiln_options, allocator_user) + sizeof given->allocator_user)
        return KILN_BAD_INPUT("options.size is %zu; set it to sizeof(kiln_options)", given->size);
    for (size_t i = sizeof *options; i < given->size; i++)
        if (((const char *)given)[i])
            return KILN_BAD_INPUT("the options set a field that Kiln %s does not have",
                                  KILN_VERSION);
    memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
    if (options->reserved) return KILN_BAD_INPUT("options.reserved must be 0");
    if ((unsigned)options->mode > KILN_MODE_BACKGROUND)
        return KILN_BAD_INPUT("options.mode is %d, which is no kiln_mode", (int)options->mode);
    if (!(options->tune_seconds >= 0))
        return KILN_BAD_INPUT("options.tune_seconds must be 0 or more");
    if (!options->allocate != !options->release)
        return KILN_BAD_INPUT("options.allocate and options.release must be set together");
    return KILN_OK;
}

/* An empty variable, like an empty option, asks for no database. */
static const char *database_path(struct arena *arena, const char *given) {
    const char *path = given ? given : secure_getenv("KILN_DB");
    const char *cache = kiln_env("XDG_CACHE_HOME", NULL), *home = kiln_env("HOME", NULL);
    if (path) return kiln_arena_text(arena, path);
    if (cache) return kiln_arena_format(arena, "%s/kiln/kiln.db", cache);
    return home ? kiln_arena_format(arena, "%s/.cache/kiln/kiln.db", home) : "";
}

static const char *search_path(struct arena *arena, const char *given, const char *variable) {
    return kiln_arena_format(arena, "%s:%s", given ? given : "", kiln_env(variable, ""));
}

static kiln_status check_folders(struct arena *arena, const char *list) {
    const char **folder = kiln_arena_split(arena, list ? list : "", ":");
    if (!folder) return KILN_NO_MEMORY();
    for (struct stat about; *folder; folder++) {
        int error = stat(*folder, &about) != 0 ? errno : S_ISDIR(about.st_mode) ? 0 : ENOTDIR;
        if (error) return KILN_BAD_INPUT("the folder of ops %s: %s", *folder, strerror(error));
    }
    return KILN_OK;
}

kiln_status kiln_options_settle(const kiln_options *given, struct arena *arena,
                                kiln_options *options, struct device_choice *choice) {
    KILN_TRY(copy_options(given, options));
    KILN_TRY(check_folders(arena, options->op_path));
    options->device = kiln_arena_text(arena, options->device ? options->device : "cuda");
    options->database = database_path(arena, options->database);
    options->shipped = search_path(arena, options->shipped, "KILN_DB_PATH");
    options->op_path = search_path(arena, options->op_path, "KILN_OP_PATH");
    if (!options->device || !options->database || !options->shipped || !options->op_path)
        return KILN_NO_MEMORY();
    KILN_TRY(kiln_parse_device(options->device, choice));

    const char *seed = kiln_env("KILN_SIM_SEED", "");
    if (seed[strspn(seed, "0123456789")])
        return KILN_BAD_INPUT("KILN_SIM_SEED is '%s'; expected a whole number", seed);
    const char *mode = kiln_env("KILN_MODE", NULL);
    if (!options->mode && mode && kiln_parse_mode(mode, &options->mode) != KILN_OK)
        return KILN_BAD_INPUT("KILN_MODE: %s", kiln_last_error());
    options->size = sizeof *options;
    if (!options->mode && choice->kind == DEVICE_CUDA) options->mode = KILN_MODE_BACKGROUND;
    if (options->tune_seconds == 0) options->tune_seconds = DEFAULT_TUNE_SECONDS;
    return KILN_OK;
}

kiln_status kiln_options_binary_limit(double *bytes) {
    const char *text = kiln_env("KILN_DB_LIMIT", DEFAULT_BINARY_MIB);
    if (text[strspn(text, "0123456789")])
        return KILN_BAD_INPUT("KILN_DB_LIMIT is '%s'; expected a whole number of MiB", text);
    *bytes = strtod(text, NULL) * (1 << 20);
    return KILN_OK;
}
