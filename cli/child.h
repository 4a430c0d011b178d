/* A second process of this program, and the JSON lines that it sends to CLI_EVENTS. */
#ifndef KILN_CLI_CHILD_H
#define KILN_CLI_CHILD_H

#include "cli/cli.h"

#include <sys/types.h>

enum { CLI_EVENTS = 3 };

struct child {
    pid_t pid;
    int events; /* to poll */
    char *unread;
    size_t unread_size;
};

/* It gets `input` on standard input. What it prints goes to standard error. */
kiln_status cli_child_start(const char **argv, const json_t *input, struct child *child);

/* Reads once, and gives `heed` each whole event. False when there will be no more. */
bool cli_child_listen(struct child *child, void (*heed)(void *user, json_t *event), void *user);

/* Kills it, unless it is dying already, and returns its wait status. */
int cli_child_end(struct child *child);

#endif
