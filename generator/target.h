/* Targets as text. */
#ifndef KILN_GENERATOR_TARGET_H
#define KILN_GENERATOR_TARGET_H

#include "generator/generator.h"

/* "sm_90a" for arch 90, "sm_80" for 80, and "host" for a simulated target. */
struct target_name {
    char text[16];
};
struct target_name kiln_target_name(const struct target *target);

/* Reads "sm_90a", "sm_90" or "90". */
kiln_status kiln_parse_arch(const char *text, int *arch);

/* A whole target as text, and back. Databases store this, so it is a format. */
struct target_text {
    char text[256];
};
struct target_text kiln_spell_target(const struct target *target);
bool kiln_read_target(const char *text, struct target *target);

#endif
