#include "runtime/tune/harness.h"

#include "base/digest.h"
#include "base/tensor.h"
#include "runtime/launch/inspect.h"
#include "runtime/launch/loader.h"
#include "runtime/tune/compare.h"
#include "runtime/tune/guard.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    WORKSPACE_POISON = 0x7f, /* huge, as a float and as an index */
    WORST_ELEMENT = 8,       /* tolerances of the largest value, by which one element may be off */
    DRAWS = 12,              /* runs of a perturbed reference */
    WATCHED_BYTES = 1 << 18, /* at the start of each sampled input */
    ROTATIONS = 32,          /* of a changing input */
    ROTATED_BYTES = 1 << 22  /* a larger one stays as it is, to spare memory */
};

struct output {
    struct guarded own;
    void *expected;
    const void *initial; /* what an in-out tensor starts from */
    void *envelope;      /* a double for each element: how far perturbing the reference moves it */
    struct comparison plain, enveloped;
};

struct harness {
    const struct device_scope *scope;
    const struct binding *binding;
    struct frame frame;
    struct guarded samples[KILN_MAX_TENSORS];
    struct program sample;
    bool sealed; /* every input is the sample's, and has a seal */
    struct digest seals[KILN_MAX_TENSORS];
    char watched[WATCHED_BYTES];
    struct output outputs[KILN_MAX_TENSORS];
    char *rotations[KILN_MAX_TENSORS]; /* of each changing sample, once it has been timed */
    void *flush;
    struct comparer comparer;
    bool breached;
    bool expects_reference, surveyed; /* the latter once any envelopes have been made */
    struct arena arena;
};

static kiln_status copy(const struct device_scope *scope, void *to, const void *from,
                        size_t bytes) {
    return bytes ? scope->device->ops->copy(to, from, bytes, scope->stream) : KILN_OK;
}

/* Memory for a slot, aligned no better than the key promises. */
static kiln_status guard_slot(struct harness *harness, int s, struct guarded *out) {
    kiln_tensor tensor = kiln_frame_tensor(harness->binding, &harness->frame, s);
    size_t promised = (size_t)harness->binding->variables[0].min.integer,
           least = (size_t)harness->binding->slots[s].least_align;
    size_t shift = (promised > least ? promised : least) % 16;
    KILN_TRY(kiln_guarded_allocate(harness->scope, kiln_tensor_bytes(&tensor), shift, out));
    harness->frame.data[s] = out->data;
    return KILN_OK;
}

static kiln_status seal(struct harness *harness, int s, struct digest *digest) {
    const struct guarded *input = &harness->samples[s];
    size_t bytes = input->bytes < WATCHED_BYTES ? input->bytes : WATCHED_BYTES;
    KILN_TRY(kiln_transfer(harness->scope, harness->watched, input->data, bytes));
    *digest = kiln_digest(harness->watched, bytes);
    return KILN_OK;
}

static kiln_status write_sample(struct harness *harness) {
    for (int s = 0; s < harness->binding->slot_count; s++)
        if (harness->samples[s].block)
            KILN_TRY(kiln_guarded_poison(harness->scope, &harness->samples[s], 0));
    KILN_TRY(kiln_run_program(harness->scope, &harness->sample, &harness->frame, NULL, 0));
    for (int s = 0; harness->sealed && s < harness->binding->slot_count; s++)
        if (harness->samples[s].block) KILN_TRY(seal(harness, s, &harness->seals[s]));
    return KILN_OK;
}

/* A program that has written into the sample fails, and the sample is made again for the next. */
static kiln_status check_sample(struct harness *harness) {
    for (int s = 0; harness->sealed && s < harness->binding->slot_count; s++) {
        const char *name = harness->binding->slots[s].name;
        struct digest now;
        if (!harness->samples[s].block) continue;
        KILN_TRY(seal(harness, s, &now));
        kiln_status guards = kiln_guarded_check(harness->scope, &harness->samples[s], name);
        if (guards != KILN_ERROR_MISMATCH) KILN_TRY(guards);
        if (!guards && strcmp(now.hex, harness->seals[s].hex) == 0) continue;
        KILN_TRY(write_sample(harness));
        return KILN_FAIL(KILN_ERROR_MISMATCH, "it wrote in or beside its input %s", name);
    }
    return KILN_OK;
}

/* Samples every input, and then goes back to those of the caller's that the op will take. */
static kiln_status make_sample(struct harness *harness, const struct frame *given) {
    const struct binding *binding = harness->binding;
    for (int s = 0; s < binding->slot_count; s++)
        if (binding->slots[s].role != KILN_ROLE_OUT)
            KILN_TRY(guard_slot(harness, s, &harness->samples[s]));
    KILN_TRY(kiln_prepare(harness->scope, binding, PROGRAM_SAMPLE, NULL, &harness->arena,
                          &harness->sample));
    harness->sealed = !given;
    KILN_TRY(write_sample(harness));
    for (int s = 0; given && s < binding->slot_count; s++) {
        if (binding->slots[s].sampled) continue;
        kiln_release(harness->scope, harness->samples[s].block);
        harness->samples[s].block = NULL;
        harness->frame.data[s] = given->data[s];
    }
    return KILN_OK;
}

static kiln_status reset_outputs(struct harness *harness) {
    for (int s = 0; s < harness->binding->slot_count; s++) {
        const struct slot *slot = &harness->binding->slots[s];
        const struct output *output = &harness->outputs[s];
        if (slot->role == KILN_ROLE_IN) continue;
        KILN_TRY(
            kiln_guarded_poison(harness->scope, &output->own, kiln_poison_for(slot->compare_as)));
        if (slot->role == KILN_ROLE_INOUT)
            KILN_TRY(copy(harness->scope, output->own.data, output->initial, output->own.bytes));
    }
    return KILN_OK;
}

kiln_status kiln_harness_open(const struct device_scope *scope, const struct binding *binding,
                              const struct frame *given, bool for_tuning,
                              struct harness **harness) {
    struct harness *made = *harness = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    made->scope = made->comparer.scope = scope;
    made->binding = binding;
    if (given)
        made->frame = *given;
    else
        kiln_frame_init(binding, &made->frame);
    bool needs_sample = !given;
    for (int s = 0; s < binding->slot_count; s++)
        needs_sample |= for_tuning && binding->slots[s].sampled;
    if (needs_sample) KILN_TRY(make_sample(made, given));
    for (int s = 0; s < binding->slot_count; s++) {
        made->outputs[s].initial = made->frame.data[s];
        if (binding->slots[s].role != KILN_ROLE_IN)
            KILN_TRY(guard_slot(made, s, &made->outputs[s].own));
    }
    return reset_outputs(made);
}

void kiln_harness_close(struct harness *harness) {
    if (!harness) return;
    for (int s = 0; s < harness->binding->slot_count; s++) {
        kiln_release(harness->scope, harness->samples[s].block);
        kiln_release(harness->scope, harness->rotations[s]);
        kiln_release(harness->scope, harness->outputs[s].own.block);
        kiln_release(harness->scope, harness->outputs[s].expected);
        kiln_release(harness->scope, harness->outputs[s].envelope);
    }
    kiln_release(harness->scope, harness->flush);
    kiln_comparer_close(&harness->comparer);
    kiln_arena_free(&harness->arena);
    free(harness);
}

const struct frame *kiln_harness_frame(const struct harness *harness) { return &harness->frame; }

/* ---- Checking -------------------------------------------------------------------------------- */

static kiln_status run_guarded(struct harness *harness, const struct program *program,
                               int workspace_byte) {
    const struct device_scope *scope = harness->scope;
    struct guarded workspace = {0};
    size_t bytes = 0;
    KILN_TRY(kiln_workspace_bytes(program, &harness->frame, &bytes));
    KILN_TRY(kiln_guarded_allocate(scope, bytes, 0, &workspace));
    kiln_status status = kiln_guarded_poison(scope, &workspace, workspace_byte);
    if (!status) status = reset_outputs(harness);
    if (!status)
        status =
            kiln_execute(scope->device, program, &harness->frame, workspace.data, scope->stream);
    if (!status) status = check_sample(harness);
    if (!status) status = kiln_guarded_check(scope, &workspace, "the workspace");
    for (int s = 0; !status && s < harness->binding->slot_count; s++)
        if (harness->outputs[s].own.block)
            status = kiln_guarded_check(scope, &harness->outputs[s].own,
                                        harness->binding->slots[s].name);
    harness->breached |= status == KILN_ERROR_MISMATCH;
    kiln_release(scope, workspace.block);
    return status;
}

bool kiln_harness_breached(const struct harness *harness) { return harness->breached; }

static kiln_status compare_output(struct harness *harness, int s, struct difference *found) {
    const struct output *output = &harness->outputs[s];
    return kiln_compare(&harness->comparer, &output->plain,
                        &(struct comparands){.got = output->own.data, .expected = output->expected},
                        found);
}

kiln_status kiln_harness_expect(struct harness *harness, const struct program *program) {
    struct program reference;
    if (!program)
        KILN_TRY(kiln_prepare(harness->scope, harness->binding, PROGRAM_REFERENCE, NULL,
                              &harness->arena, &reference));
    KILN_TRY(run_guarded(harness, program ? program : &reference, WORKSPACE_POISON));
    harness->expects_reference = !program;
    for (int s = 0; s < harness->binding->slot_count; s++) {
        struct output *output = &harness->outputs[s];
        if (!output->own.bytes) continue;
        if (!output->expected) {
            KILN_TRY(kiln_comparison_prepare(&harness->comparer,
                                             harness->binding->slots[s].compare_as,
                                             output->own.bytes, false, &output->plain));
            KILN_TRY(kiln_acquire(harness->scope, output->own.bytes, &output->expected));
        }
        KILN_TRY(copy(harness->scope, output->expected, output->own.data, output->own.bytes));
    }
    return KILN_OK;
}

kiln_status kiln_harness_census(struct harness *harness, struct census *census) {
    *census = (struct census){0};
    for (int s = 0; s < harness->binding->slot_count; s++) {
        const struct slot *slot = &harness->binding->slots[s];
        struct difference found;
        if (!harness->outputs[s].own.bytes || slot->role != KILN_ROLE_OUT) continue;
        KILN_TRY(compare_output(harness, s, &found));
        kiln_tensor packed = kiln_frame_tensor(harness->binding, &harness->frame, s);
        memset(packed.strides, 0, sizeof packed.strides);
        size_t gaps = (harness->outputs[s].own.bytes - kiln_tensor_bytes(&packed)) /
                      kiln_dtype_size(packed.dtype);
        census->unwritten += found.poisoned - (double)gaps;
        if (kiln_dtype_is_float(slot->compare_as))
            census->not_finite += found.not_finite - found.poisoned;
        double least_normal = slot->compare_as == KILN_F16 ? 0x1p-14 : FLT_MIN;
        census->underflows |= found.largest > 0 && found.largest < least_normal;
    }
    return KILN_OK;
}

static kiln_status has_valid_inputs(struct harness *harness, bool *valid) {
    struct program validator;
    KILN_TRY(kiln_prepare(harness->scope, harness->binding, PROGRAM_VALIDATE, NULL, &harness->arena,
                          &validator));
    kiln_status status =
        kiln_validate(harness->scope, harness->binding, &validator, &harness->frame);
    *valid = status == KILN_OK;
    return status == KILN_ERROR_INPUT ? KILN_OK : status;
}

kiln_status kiln_harness_sound(struct harness *harness, bool *sound) {
    KILN_TRY(has_valid_inputs(harness, sound));
    for (int s = 0; *sound && s < harness->binding->slot_count; s++) {
        const struct slot *slot = &harness->binding->slots[s];
        kiln_tensor input = kiln_frame_tensor(harness->binding, &harness->frame, s);
        size_t bytes = kiln_tensor_bytes(&input);
        void *data = (void *)harness->outputs[s].initial;
        struct comparison itself;
        struct difference found;
        if (slot->role == KILN_ROLE_OUT || !bytes || !kiln_dtype_is_float(slot->dtype)) continue;
        KILN_TRY(kiln_comparison_prepare(&harness->comparer, slot->dtype, bytes, false, &itself));
        KILN_TRY(kiln_compare(&harness->comparer, &itself,
                              &(struct comparands){.got = data, .expected = data}, &found));
        *sound = found.not_finite == 0;
    }
    return KILN_OK;
}

/* ---- Judging --------------------------------------------------------------------------------- */

static size_t elements_of(const struct harness *harness, int s) {
    return harness->outputs[s].own.bytes / kiln_dtype_size(harness->binding->slots[s].compare_as);
}

static kiln_status open_envelope(struct harness *harness, int s) {
    const struct device_scope *scope = harness->scope;
    struct output *output = &harness->outputs[s];
    size_t bytes = elements_of(harness, s) * sizeof(double);
    KILN_TRY(kiln_comparison_prepare(&harness->comparer, harness->binding->slots[s].compare_as,
                                     output->own.bytes, true, &output->enveloped));
    if (!output->envelope) KILN_TRY(kiln_acquire(scope, bytes, &output->envelope));
    return scope->device->ops->fill(output->envelope, 0, bytes, scope->stream);
}

/* Gives the outputs their envelopes, if the op can perturb its reference. It overwrites them. */
static kiln_status survey(struct harness *harness, bool *done) {
    struct program perturbed;
    KILN_TRY(kiln_prepare(harness->scope, harness->binding, PROGRAM_PERTURBED, NULL,
                          &harness->arena, &perturbed));
    *done = kiln_program_launches(&perturbed);
    for (int draw = 0; *done && draw < DRAWS; draw++) {
        KILN_TRY(run_guarded(harness, &perturbed, draw));
        for (int s = 0; s < harness->binding->slot_count; s++) {
            struct output *output = &harness->outputs[s];
            struct difference found;
            if (!output->own.bytes) continue;
            if (!draw) KILN_TRY(open_envelope(harness, s));
            struct comparands these = {output->own.data, output->expected, output->envelope,
                                       .widens = true};
            KILN_TRY(kiln_compare(&harness->comparer, &output->enveloped, &these, &found));
        }
    }
    harness->surveyed = true;
    return KILN_OK;
}

static double relative_error(const struct difference *found) {
    return found->error2 > 0 ? sqrt(found->error2 / found->norm2) : 0;
}

static kiln_status judge(const struct slot *slot, const struct difference *found) {
    if (found->misfits > 0)
        return KILN_FAIL(KILN_ERROR_MISMATCH, "%.0f elements of %s are unwritten or %s",
                         found->misfits, slot->name,
                         kiln_dtype_is_float(slot->compare_as) ? "not finite" : "wrong");
    if (!(relative_error(found) <= slot->tolerance))
        return KILN_FAIL(KILN_ERROR_MISMATCH, "%s has a relative error of %.2g; %.2g is allowed",
                         slot->name, relative_error(found), slot->tolerance);
    if (found->worst > WORST_ELEMENT * slot->tolerance * found->largest)
        return KILN_FAIL(KILN_ERROR_MISMATCH,
                         "an element of %s is off by %.2g, among values up to %.2g", slot->name,
                         found->worst, found->largest);
    return KILN_OK;
}

/* Measures an output again, but for the errors that its ill-conditioned elements are allowed. */
static kiln_status excuse(struct harness *harness, int s, struct difference *found) {
    const struct output *output = &harness->outputs[s];
    struct comparands these = {output->own.data, output->expected, output->envelope,
                               .doubt = WORST_ELEMENT * harness->binding->slots[s].tolerance,
                               .typical = sqrt(found->norm2 / (double)elements_of(harness, s))};
    return kiln_compare(&harness->comparer, &output->enveloped, &these, found);
}

static kiln_status judge_outputs(struct harness *harness, double *error) {
    bool lenient = harness->expects_reference && harness->surveyed;
    *error = 0;
    for (int s = 0; s < harness->binding->slot_count; s++) {
        const struct slot *slot = &harness->binding->slots[s];
        struct difference found;
        if (!harness->outputs[s].own.bytes) continue;
        KILN_TRY(compare_output(harness, s, &found));
        if (lenient && harness->outputs[s].envelope && judge(slot, &found))
            KILN_TRY(excuse(harness, s, &found));
        *error = found.misfits > 0 ? INFINITY : fmax(*error, relative_error(&found));
        KILN_TRY(judge(slot, &found));
    }
    return KILN_OK;
}

kiln_status kiln_harness_check(struct harness *harness, const struct program *program,
                               double *error) {
    *error = NAN;
    KILN_TRY(run_guarded(harness, program, WORKSPACE_POISON));
    kiln_status status = judge_outputs(harness, error);
    if (status != KILN_ERROR_MISMATCH || !harness->expects_reference || harness->surveyed)
        return status;
    bool overwritten = false;
    KILN_TRY(survey(harness, &overwritten));
    if (overwritten) KILN_TRY(run_guarded(harness, program, WORKSPACE_POISON));
    return judge_outputs(harness, error);
}

/* ---- Timing ---------------------------------------------------------------------------------- */

/* Where a slot's rotation lies. Each is aligned as the sample is. */
static char *rotation(const struct harness *harness, int s, size_t turn) {
    const struct guarded *sample = &harness->samples[s];
    size_t lines = sample->bytes / KILN_WORKSPACE_ALIGN + 2;
    return harness->rotations[s] + turn * lines * KILN_WORKSPACE_ALIGN +
           (uintptr_t)sample->data % KILN_WORKSPACE_ALIGN;
}

/* One input over and over would keep all that it leads to in L2. Rotations keep its statistics. */
static kiln_status make_rotations(struct harness *harness, int s) {
    const struct guarded *sample = &harness->samples[s];
    const struct slot *slot = &harness->binding->slots[s];
    if (!slot->changing || !sample->block || harness->rotations[s]) return KILN_OK;
    if (!sample->bytes || sample->bytes > ROTATED_BYTES) return KILN_OK;
    size_t size = kiln_dtype_size(slot->dtype), room = sample->bytes + 2UL * KILN_WORKSPACE_ALIGN;
    void *memory = NULL;
    KILN_TRY(kiln_acquire(harness->scope, ROTATIONS * room, &memory));
    harness->rotations[s] = memory;
    for (size_t turn = 0; turn < ROTATIONS; turn++) {
        size_t head = sample->bytes / size * turn / ROTATIONS * size, tail = sample->bytes - head;
        char *to = rotation(harness, s, turn);
        KILN_TRY(copy(harness->scope, to, (char *)sample->data + head, tail));
        KILN_TRY(copy(harness->scope, to + tail, sample->data, head));
    }
    return KILN_OK;
}

struct work {
    const struct harness *harness;
    const struct program *program;
    void *workspace;
    struct frame *frame;
    size_t *runs;
};

static kiln_status run_work(const void *argument, kiln_stream stream) {
    const struct work *work = argument;
    const struct harness *harness = work->harness;
    size_t turn = (*work->runs)++ % ROTATIONS;
    for (int s = 0; s < harness->binding->slot_count; s++)
        if (harness->rotations[s]) work->frame->data[s] = rotation(harness, s, turn);
    return kiln_execute(harness->scope->device, work->program, work->frame, work->workspace,
                        stream);
}

kiln_status kiln_harness_time(struct harness *harness, const struct program *program,
                              double *microseconds, int count) {
    const struct device_scope *scope = harness->scope;
    size_t flush_bytes = harness->binding->cold ? 3 * scope->device->l2_bytes : 0, bytes = 0;
    struct frame frame = harness->frame;
    struct work work = {harness, program, NULL, &frame, &(size_t){0}};
    for (int s = 0; s < harness->binding->slot_count; s++) KILN_TRY(make_rotations(harness, s));
    if (!harness->flush) KILN_TRY(kiln_acquire(scope, flush_bytes, &harness->flush));
    KILN_TRY(kiln_workspace_bytes(program, &harness->frame, &bytes));
    KILN_TRY(kiln_acquire(scope, bytes, &work.workspace));
    struct timing timing = {run_work, &work, harness->flush, flush_bytes};
    kiln_status status = scope->device->ops->time(&timing, scope->stream, microseconds, count);
    kiln_release(scope, work.workspace);
    return status;
}
