/* A launch record holds a plan's steps and the key of their binary. With it a shipped winner runs
 * with no source being generated, which is most of the time to a first result.
 *
 * It is stored among the binaries, under a hash of all that the plan depends on: the templates, the
 * family, the config and the target. Files on the op path could be any of that, so a context that
 * has one neither writes nor reads records. */
#ifndef KILN_RUNTIME_RECORD_H
#define KILN_RUNTIME_RECORD_H

#include "base/digest.h"
#include "runtime/launch/context.h"
#include "tunedb/tunedb.h"

struct digest kiln_record_key(const struct binding *binding, const char *config,
                              const struct target *target);

/* Leaves `record->bytes` NULL where there can be none. */
kiln_status kiln_record_make(const kiln_context *context, const struct binding *binding,
                             const char *config, const struct target *target,
                             const struct digest *binary, struct arena *arena,
                             struct binary *record);

/* Says whether a database has the plan's record and binary, and these are now loaded. */
bool kiln_record_load(const struct device_scope *scope, const struct binding *binding,
                      const char *config, struct arena *arena, struct program *program);

#endif
