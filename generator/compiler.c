#include "generator/compiler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/utsname.h>

kiln_status kiln_compile(struct build *build) {
    return build->target->simulated ? kiln_cxx_compile(build) : kiln_nvrtc_compile(build);
}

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

struct digest kiln_binary_key(const char *source, const struct target *target) {
    struct utsname host = {0};
    if (target->simulated) uname(&host);
    char recipe[512];
    snprintf(recipe, sizeof recipe, "%s %s%s %s", kiln_digest(source, strlen(source)).hex,
             kiln_target_name(target).text, host.machine,
             target->simulated ? kiln_cxx_options : kiln_nvrtc_options);
    return kiln_digest(recipe, strlen(recipe));
}
