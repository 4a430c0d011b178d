#include "runtime/tune/verify.h"

static kiln_status turn_to_sample(struct verifier *verifier) {
    struct harness *sampled = NULL;
    kiln_status status =
        kiln_harness_open(verifier->scope, verifier->binding, NULL, true, &sampled);
    if (status) {
        kiln_harness_close(sampled);
        return status;
    }
    verifier->full = sampled;
    verifier->on_given = false;
    verifier->anchor = NULL;
    verifier->upsets++;
    return KILN_OK;
}

kiln_status kiln_verifier_open(const struct device_scope *scope, const struct binding *binding,
                               const struct frame *given, const struct observer *observer,
                               struct arena *arena, struct verifier *verifier) {
    *verifier = (struct verifier){
        .observer = observer, .scope = scope, .binding = binding, .on_given = given};
    KILN_TRY(
        kiln_bind(scope->context, binding->ragged, NULL, 0, 0, arena, &verifier->ragged_binding));
    KILN_TRY(kiln_harness_open(scope, &verifier->ragged_binding, NULL, true, &verifier->ragged));
    KILN_TRY(kiln_harness_expect(verifier->ragged, NULL));
    KILN_TRY(kiln_harness_open(scope, binding, given, true, &verifier->timed));
    verifier->full = verifier->timed;
    bool sound = true;
    if (given) KILN_TRY(kiln_harness_sound(verifier->full, &sound));
    return sound ? KILN_OK : turn_to_sample(verifier);
}

void kiln_verifier_close(struct verifier *verifier) {
    if (verifier->full != verifier->timed) kiln_harness_close(verifier->full);
    kiln_harness_close(verifier->timed);
    kiln_harness_close(verifier->ragged);
}

bool kiln_verifier_breached(const struct verifier *verifier) {
    return kiln_harness_breached(verifier->ragged) || kiln_harness_breached(verifier->full) ||
           kiln_harness_breached(verifier->timed);
}

/* The time that the reference takes is not held against `config`. */
static kiln_status expect_reference(struct verifier *verifier, const char *config) {
    if (verifier->observer) verifier->observer->begin(ACTIVITY_OWN, NULL);
    kiln_status status = kiln_harness_expect(verifier->full, NULL);
    if (verifier->observer) verifier->observer->begin(ACTIVITY_RUNNING, config);
    return status;
}

/* The others could share a hole in the anchor's outputs, so only the reference can excuse one. If
 * both overflow on the caller's inputs, those would hide errors. An underflow would feign some. */
static kiln_status set_anchor(struct verifier *verifier, const char *config,
                              const struct program *program) {
    struct census own, excused;
    KILN_TRY(kiln_harness_expect(verifier->full, program));
    KILN_TRY(kiln_harness_census(verifier->full, &own));
    if (own.underflows && verifier->on_given) return turn_to_sample(verifier);
    if (own.unwritten > 0 || (own.not_finite > 0 && verifier->on_given)) {
        KILN_TRY(expect_reference(verifier, config));
        KILN_TRY(kiln_harness_census(verifier->full, &excused));
        if (excused.not_finite > 0 && verifier->on_given) return turn_to_sample(verifier);
        if (own.unwritten > excused.unwritten)
            return KILN_FAIL(KILN_ERROR_MISMATCH, "it left %.0f elements unwritten",
                             own.unwritten - excused.unwritten);
        KILN_TRY(kiln_harness_expect(verifier->full, program));
    }
    verifier->anchor = program;
    return KILN_OK;
}

/* A candidate disagrees with the anchor. If the reference sides with the candidate, it takes the
 * anchor's place. If it sides with neither, the caller's inputs may be beyond any kernel, as where
 * a sum cancels, and the sample must decide. On the sample itself the anchor stays. */
static kiln_status arbitrate(struct verifier *verifier, const char *config,
                             const struct program *program) {
    double error = 0;
    KILN_TRY(expect_reference(verifier, config));
    kiln_status of_anchor =
        verifier->on_given ? kiln_harness_check(verifier->full, verifier->anchor, &error) : KILN_OK;
    kiln_status verdict = kiln_harness_check(verifier->full, program, &error);
    if (verdict == KILN_ERROR_MISMATCH && of_anchor == KILN_ERROR_MISMATCH &&
        !kiln_harness_breached(verifier->full))
        return turn_to_sample(verifier);
    if (verdict) KILN_TRY(kiln_harness_expect(verifier->full, verifier->anchor));
    verifier->overruled = verdict == KILN_OK;
    verifier->upsets += verifier->overruled;
    return verdict;
}

kiln_status kiln_verify(struct verifier *verifier, const char *config,
                        const struct program *program, double *error) {
    double full_error = 0;
    KILN_TRY(kiln_harness_check(verifier->ragged, program, error));
    if (!verifier->anchor) return set_anchor(verifier, config, program);
    kiln_status status = kiln_harness_check(verifier->full, program, &full_error);
    return status == KILN_ERROR_MISMATCH && !verifier->overruled
               ? arbitrate(verifier, config, program)
               : status;
}

kiln_status kiln_verifier_confirm(struct verifier *verifier, const char *config,
                                  const struct program *program) {
    double error = 0;
    KILN_TRY(expect_reference(verifier, config));
    return kiln_harness_check(verifier->full, program, &error);
}
