#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[KILN_MESSAGE_SIZE];

void kiln_set_error(const char *format, ...) {
    char fresh[KILN_MESSAGE_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(fresh, sizeof fresh, format, args);
    va_end(args);
    memcpy(message, fresh, strlen(fresh) + 1);
}

const char *kiln_last_error(void) { return message; }
