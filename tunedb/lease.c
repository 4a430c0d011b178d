/* A lease is a lock on one byte, chosen by a hash of the key, of the empty file DATABASE-leases.
 * The kernel drops it the moment that its holder dies, so there is no heartbeat and no expiry.
 *
 * The locks belong to an open file and not to a process, so two contexts in one process exclude
 * each other too. They cannot be on the database itself: closing any descriptor of that file would
 * drop the locks that SQLite holds. */
#include "base/digest.h"
#include "base/system.h"
#include "tunedb/sql.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 20000, OFFSET_DIGITS = 15 };

static off_t byte_of(const char *text) {
    struct digest digest = kiln_digest(text, strlen(text));
    digest.hex[OFFSET_DIGITS] = '\0';
    return (off_t)strtoll(digest.hex, NULL, 16);
}

int kiln_tunedb_lease(struct tunedb *db, const struct shape_key *shape, double seconds) {
    struct arena arena = {0};
    const char *path = kiln_arena_format(&arena, "%s-leases", db->path);
    int lease =
        path && db->writable ? open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666) : -1;
    kiln_arena_free(&arena);
    struct flock byte = {
        .l_type = F_WRLCK, .l_start = byte_of(shape->key) ^ byte_of(shape->device), .l_len = 1};
    double deadline = kiln_now() + seconds;
    while (lease >= 0 && fcntl(lease, F_OFD_SETLK, &byte) != 0) {
        if ((errno != EAGAIN && errno != EACCES) || kiln_now() > deadline) {
            close(lease);
            return -1;
        }
        usleep(POLL_MICROSECONDS);
    }
    return lease;
}

void kiln_tunedb_release(int lease) {
    if (lease < 0) return;
    /* Closing is not enough if a child that was forked meanwhile shares the open file. */
    fcntl(lease, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    close(lease);
}
