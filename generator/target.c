#include "generator/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct target_name kiln_target_name(const struct target *target) {
    struct target_name name = {"host"};
    if (!target->simulated)
        snprintf(name.text, sizeof name.text, "sm_%d%s", target->arch,
                 target->arch == 90 ? "a" : "");
    return name;
}

kiln_status kiln_parse_arch(const char *text, int *arch) {
    char *end = NULL;
    long number = strtol(strncasecmp(text, "sm_", 3) == 0 ? text + 3 : text, &end, 10);
    if (number < 80 || number > 999 || (*end && (number != 90 || strcasecmp(end, "a") != 0)))
        return KILN_BAD_INPUT("'%s' is not an architecture that Kiln supports: expected sm_80 or "
                              "later, such as sm_86 or sm_90a",
                              text);
    *arch = (int)number;
    return KILN_OK;
}

struct target_text kiln_spell_target(const struct target *target) {
    struct target_text spelt;
    snprintf(spelt.text, sizeof spelt.text,
             "arch=%d multiprocessors=%d shared_per_block=%d shared_per_multiprocessor=%d "
             "hertz=%.0f bytes_per_second=%.0f simulated=%d",
             target->arch, target->multiprocessors, target->shared_per_block,
             target->shared_per_multiprocessor, target->hertz, target->bytes_per_second,
             target->simulated);
    return spelt;
}

/* The number after `name` in a spelt target, or -1. */
static double field(const char *text, const char *name, double most) {
    const char *found = strstr(text, name);
    long long value = found ? strtoll(found + strlen(name), NULL, 10) : -1;
    return (double)value <= most && value >= 0 ? (double)value : -1;
}

bool kiln_read_target(const char *text, struct target *target) {
    *target = (struct target){
        .arch = (int)field(text, "arch=", 999),
        .multiprocessors = (int)field(text, " multiprocessors=", 1e6),
        .shared_per_block = (int)field(text, " shared_per_block=", 1e9),
        .shared_per_multiprocessor = (int)field(text, " shared_per_multiprocessor=", 1e9),
        .hertz = field(text, " hertz=", 1e15),
        .bytes_per_second = field(text, " bytes_per_second=", 1e18),
        .simulated = field(text, " simulated=", 1) > 0,
    };
    /* A later release may add fields at the end. */
    struct target_text spelt = kiln_spell_target(target);
    return target->arch >= 80 && strncmp(text, spelt.text, strlen(spelt.text)) == 0;
}
