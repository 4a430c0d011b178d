#include "cli/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static kiln_status read_stream(FILE *file, const char *path, size_t limit, struct arena *arena,
                               char **text, size_t *size) {
    struct stat about;
    bool regular = fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode);
    size_t room = regular ? (size_t)about.st_size : limit;
    if (room <= limit) {
        *text = kiln_arena_alloc(arena, room + 2, 1);
        if (!*text) return KILN_NO_MEMORY();
        *size = fread(*text, 1, room + 1, file);
        if (ferror(file)) return KILN_BAD_INPUT("cannot read %s: %s", path, strerror(errno));
        if (*size <= limit) return KILN_OK;
    }
    return KILN_BAD_INPUT("%s is larger than the limit of %zu MiB", path, limit >> 20);
}

kiln_status cli_read_text(const char *path, size_t limit, struct arena *arena, char **text,
                          size_t *size) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!file) return KILN_BAD_INPUT("cannot read %s: %s", path, strerror(errno));
    kiln_status status = read_stream(file, path, limit, arena, text, size);
    if (file != stdin) fclose(file);
    return status;
}

kiln_status cli_check_destination(const char *path) {
    struct stat about;
    char folder[PATH_MAX];
    const char *slash = strrchr(path, '/');
    if (stat(path, &about) == 0 && !S_ISREG(about.st_mode))
        return KILN_BAD_INPUT("cannot write %s: it is not a regular file", path);
    snprintf(folder, sizeof folder, "%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
    if (access(folder, W_OK) != 0)
        return KILN_BAD_INPUT("cannot write %s: %s", path, strerror(errno));
    return KILN_OK;
}

bool cli_same_file(const char *path, const char *other) {
    struct stat one, two;
    return stat(path, &one) == 0 && stat(other, &two) == 0 && one.st_dev == two.st_dev &&
           one.st_ino == two.st_ino;
}

enum file_kind cli_file_kind(const char *path) {
    static const char DATABASE[] = "SQLite format 3", WINNERS[] = "{\"kiln_winners\"";
    char head[sizeof DATABASE + sizeof WINNERS] = "";
    struct stat about;
    if (stat(path, &about) != 0 || !S_ISREG(about.st_mode)) return FILE_OTHER;
    if (!about.st_size) return FILE_EMPTY;
    FILE *file = fopen(path, "rbe");
    size_t size = file ? fread(head, 1, sizeof head, file) : 0;
    if (file) fclose(file);
    if (size && memcmp(head, DATABASE, sizeof DATABASE) == 0) return FILE_DATABASE;
    return memcmp(head, WINNERS, strlen(WINNERS)) == 0 ? FILE_WINNERS : FILE_OTHER;
}

kiln_status cli_draft_open(const char *path, struct draft *draft) {
    draft->path = path;
    if (asprintf(&draft->name, "%s.XXXXXX", path) < 0) return KILN_NO_MEMORY();
    draft->descriptor = mkostemp(draft->name, O_CLOEXEC);
    if (draft->descriptor >= 0) return KILN_OK;
    kiln_status status = KILN_FAIL(KILN_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
    free(draft->name);
    return status;
}

kiln_status cli_draft_close(struct draft *draft, unsigned mode, kiln_status status) {
    mode_t mask = umask(0);
    umask(mask);
    fchmod(draft->descriptor, mode & ~mask);
    if (!status && (fsync(draft->descriptor) != 0 || rename(draft->name, draft->path) != 0))
        status = KILN_FAIL(KILN_ERROR_IO, "cannot write %s: %s", draft->path, strerror(errno));
    if (status) unlink(draft->name);
    close(draft->descriptor);
    free(draft->name);
    return status;
}
