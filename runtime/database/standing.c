#include "runtime/database/standing.h"

#include "generator/compiler.h"

#include <string.h>

const char *const kiln_standing_names[] = {"current", "stale", "unknown", "retired"};

static kiln_status find(struct assessment *assessment, enum standing standing, const char *why,
                        struct arena *arena) {
    assessment->standing = standing;
    assessment->why = kiln_arena_text(arena, why);
    return assessment->why ? KILN_OK : KILN_NO_MEMORY();
}

static void add_need(struct assessment *assessment, const struct program *program) {
    if (kiln_program_launches(program))
        assessment->needs[assessment->need_count++] =
            (struct need){program->source, kiln_binary_key(program->source, &assessment->target)};
}

kiln_status kiln_assess(const kiln_context *context, const struct winner *winner,
                        const struct target *target, struct arena *arena,
                        struct assessment *assessment) {
    struct generator *generator = context->generator;
    struct binding binding;
    struct program plan, validator;
    *assessment = (struct assessment){0};
    kiln_status status =
        kiln_generate_binding(generator, winner->problem, NULL, 0, 0, arena, &binding);
    if (status == KILN_ERROR_MEMORY) return status;
    if (status) return find(assessment, STANDING_UNKNOWN, kiln_last_error(), arena);
    if (winner->shape.space > binding.space_version)
        return find(assessment, STANDING_UNKNOWN, "it is of a later version of the op", arena);
    if (winner->shape.space < binding.space_version)
        return find(assessment, STANDING_RETIRED, "the op's knobs have changed", arena);
    if (strcmp(winner->shape.key, binding.key) != 0)
        return find(assessment, STANDING_RETIRED, "its problem now has another key", arena);
    if (target)
        assessment->target = *target;
    else if (!kiln_read_target(winner->target, &assessment->target))
        return find(assessment, STANDING_UNKNOWN,
                    "the file does not describe its device; tune any key there", arena);

    status = kiln_generate_program(generator, &binding, PROGRAM_PLAN, winner->config,
                                   &assessment->target, arena, &plan);
    if (status == KILN_ERROR_INPUT)
        return find(assessment, STANDING_RETIRED, kiln_last_error(), arena);
    if (!status)
        status = kiln_generate_program(generator, &binding, PROGRAM_VALIDATE, NULL,
                                       &assessment->target, arena, &validator);
    if (status == KILN_ERROR_MEMORY) return status;
    if (status) return find(assessment, STANDING_UNKNOWN, kiln_last_error(), arena);
    assessment->binding = binding;
    add_need(assessment, &plan);
    add_need(assessment, &validator);
    if (strcmp(kiln_fingerprint(plan.source).hex, winner->fingerprint) != 0)
        assessment->standing = STANDING_STALE;
    return KILN_OK;
}

kiln_status kiln_standing(const kiln_context *context, const struct winner *winner,
                          const struct target *target, enum standing *standing) {
    struct arena scratch = {0};
    struct assessment assessment;
    kiln_status status = kiln_assess(context, winner, target, &scratch, &assessment);
    *standing = assessment.standing;
    kiln_arena_free(&scratch);
    return status;
}
