/* The one private header of the command: a search that tells an observer what it is about to do, so
 * that another process can go on from there should a config hang or kill this one. */
#ifndef KILN_RUNTIME_WORKER_H
#define KILN_RUNTIME_WORKER_H

#include "runtime/tune/request.h"

#include <jansson.h>

/* kiln_search, as `request` says. If it has `spoiled` the process, another can go on. */
kiln_status kiln_search_as(kiln_context *context, const char *problem, const kiln_arg *args,
                           size_t count, kiln_stream stream, const struct search_request *request,
                           bool *spoiled, kiln_report **report);

/* Lets a context that no other thread uses yet wait minutes for a locked database. */
void kiln_wait_for_locks(kiln_context *context);

/* A trial, as a report has it. */
json_t *kiln_json_verdict(const struct trial *trial);

#endif
