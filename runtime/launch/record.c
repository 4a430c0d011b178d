#include "runtime/launch/record.h"

#include "generator/target.h"
#include "runtime/launch/loader.h"
#include "runtime/launch/store.h"

#include <string.h>

enum { KEY_LENGTH = sizeof(struct digest) - 1 }; /* a record is its binary's key, and then text */

static bool has_op_path(const kiln_context *context) {
    const char *folders = context->options.op_path;
    return folders[strspn(folders, ":")];
}

struct digest kiln_record_key(const struct binding *binding, const char *config,
                              const struct target *target) {
    struct target_text spelt = kiln_spell_target(target);
    const char *parts[] = {kiln_templates_digest, binding->family, config, spelt.text};
    struct hasher hasher;
    kiln_hasher_start(&hasher);
    for (size_t i = 0; i < KILN_COUNT(parts); i++)
        kiln_hasher_add(&hasher, parts[i], strlen(parts[i]) + 1);
    return kiln_binary_key(kiln_hasher_digest(&hasher).hex, target);
}

kiln_status kiln_record_make(const kiln_context *context, const struct binding *binding,
                             const char *config, const struct target *target,
                             const struct digest *binary, struct arena *arena,
                             struct binary *record) {
    const char *steps = NULL;
    *record = (struct binary){0};
    if (has_op_path(context)) return KILN_OK;
    KILN_TRY(kiln_generate_record(context->generator, binding, config, target, arena, &steps));
    *record =
        (struct binary){.key = kiln_arena_text(arena, kiln_record_key(binding, config, target).hex),
                        .target = kiln_arena_text(arena, kiln_target_name(target).text),
                        .compiler = "Kiln " KILN_VERSION,
                        .bytes = kiln_arena_format(arena, "%s%s", binary->hex, steps),
                        .size = KEY_LENGTH + strlen(steps) + 1};
    return record->key && record->target && record->bytes ? KILN_OK : KILN_NO_MEMORY();
}

bool kiln_record_load(const struct device_scope *scope, const struct binding *binding,
                      const char *config, struct arena *arena, struct program *program) {
    const kiln_context *context = scope->context;
    struct digest key = kiln_record_key(binding, config, &scope->device->target), binary = {0};
    struct binary record;
    if (has_op_path(context) || !kiln_store_binary(context->store, key.hex, arena, &record))
        return false;
    const char *text = record.bytes;
    if (record.size <= KEY_LENGTH || text[record.size - 1]) return false;
    memcpy(binary.hex, text, KEY_LENGTH);
    kiln_status status =
        kiln_replay_record(context->generator, binding, text + KEY_LENGTH, arena, program);
    if (!status) status = kiln_load_stored(scope, &binary, program);
    kiln_log(context, KILN_LOG_INFO, "%s: its launch record %s%s", binding->key,
             status ? "is passed over: " : "serves", status ? kiln_last_error() : "");
    return status == KILN_OK;
}
