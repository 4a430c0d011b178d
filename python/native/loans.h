/* Kiln's allocator callbacks, served by the framework that a call's tensors belong to. */
#ifndef KILN_PYTHON_LOANS_H
#define KILN_PYTHON_LOANS_H

#include "dlpack.h"

#include <kiln/kiln.h>

/* Names the lender for this thread's next call, which must be in the lender's current stream. */
void loans_from(const struct dl_framework *framework, struct dl_device device);

void *loans_allocate(void *user, size_t bytes, kiln_stream stream);
void loans_release(void *user, void *memory, kiln_stream stream);

#endif
