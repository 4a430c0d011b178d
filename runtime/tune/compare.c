#include "runtime/tune/compare.h"

#include "base/tensor.h"
#include "runtime/launch/frame.h"
#include "runtime/launch/loader.h"

#include <math.h>
#include <string.h>

enum {
    FLOAT_POISON = 0xff,  /* a NaN in every float dtype */
    INTEGER_POISON = 0xa5 /* not -1, which is a common result */
};

int kiln_poison_for(kiln_dtype dtype) {
    return kiln_dtype_is_float(dtype) ? FLOAT_POISON : INTEGER_POISON;
}

static size_t lanes_for(size_t elements) {
    return elements / 64 < KILN_MAX_LANES ? elements / 64 + 1 : KILN_MAX_LANES;
}

kiln_status kiln_comparison_prepare(struct comparer *comparer, kiln_dtype dtype, size_t bytes,
                                    bool enveloped, struct comparison *comparison) {
    size_t elements = bytes / kiln_dtype_size(dtype);
    const char *problem = kiln_arena_format(
        &comparer->arena, "lib.compare dtype=%s N=%zu L=%zu poison=%d%s", kiln_dtype_name(dtype),
        elements, lanes_for(elements), kiln_poison_for(dtype), enveloped ? " with=envelope" : "");
    if (!problem) return KILN_NO_MEMORY();
    KILN_TRY(kiln_generate_binding(comparer->scope->context->generator, problem, NULL, 0, 0,
                                   &comparer->arena, &comparison->binding));
    KILN_TRY(kiln_prepare(comparer->scope, &comparison->binding, PROGRAM_REFERENCE, NULL,
                          &comparer->arena, &comparison->program));
    return comparer->lanes
               ? KILN_OK
               : kiln_acquire(comparer->scope, sizeof comparer->host_lanes, &comparer->lanes);
}

kiln_status kiln_compare(struct comparer *comparer, const struct comparison *comparison,
                         const struct comparands *these, struct difference *total) {
    const struct binding *binding = &comparison->binding;
    struct frame frame;
    kiln_frame_init(binding, &frame);
    memcpy((void *)frame.data,
           (void *[]){these->got, these->expected, comparer->lanes, these->envelope},
           4 * sizeof(void *));
    for (int v = 0; v < binding->variable_count; v++) {
        const char *name = binding->variables[v].name;
        if (strcmp(name, "widens") == 0) frame.values[v].integer = these->widens;
        if (strcmp(name, "doubt") == 0) frame.values[v].real = these->doubt;
        if (strcmp(name, "typical") == 0) frame.values[v].real = these->typical;
    }
    size_t lanes = (size_t)kiln_frame_tensor(binding, &frame, 2).shape[0];
    KILN_TRY(kiln_run_program(comparer->scope, &comparison->program, &frame, NULL, 0));
    KILN_TRY(kiln_transfer(comparer->scope, comparer->host_lanes, comparer->lanes,
                           lanes * sizeof *total));
    *total = (struct difference){0};
    for (const struct difference *lane = comparer->host_lanes; lane < comparer->host_lanes + lanes;
         lane++) {
        total->error2 += lane->error2;
        total->norm2 += lane->norm2;
        total->worst = fmax(total->worst, lane->worst);
        total->largest = fmax(total->largest, lane->largest);
        total->misfits += lane->misfits;
        total->poisoned += lane->poisoned;
        total->not_finite += lane->not_finite;
    }
    return KILN_OK;
}

void kiln_comparer_close(struct comparer *comparer) {
    kiln_release(comparer->scope, comparer->lanes);
    kiln_arena_free(&comparer->arena);
}
