/* Content hashes: XXH3-128 as 32 hexadecimal digits. Databases store them, so this is a format. */
#ifndef KILN_BASE_DIGEST_H
#define KILN_BASE_DIGEST_H

#include <stddef.h>

struct digest {
    char hex[33];
};

struct digest kiln_digest(const void *bytes, size_t size);

#endif
