#include "runtime/launch/store.h"

#include "base/system.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What these add to a relative's distance. Many keys may have one scale. */
static const double OTHER_KEY = 0.01, OTHER_DEVICE = 1000;

/* How long a file that was locked is left alone, so that each lookup does not wait for it anew. */
static const double LOCKED_SECONDS = 30;

struct file {
    const char *path;
    struct tunedb *db;
    _Atomic double read_again, write_again; /* when, on kiln_now's clock */
    atomic_uint warned;                     /* a bit for each status */
};

struct store {
    kiln_context *context;
    pthread_mutex_t opening;
    struct file *files;
    int count;
    struct arena arena;
};

/* The database that was installed with Kiln, found from the library or from the command. */
static bool find_pretuned(char path[PATH_MAX]) {
    if (kiln_beside(KILN_LIBRARY_TO_DATA "/pretuned.db", path)) return true;
    return kiln_beside(KILN_COMMAND_TO_DATA "/pretuned.db", path);
}

kiln_status kiln_store_create(kiln_context *context, struct store **store) {
    struct store *made = *store = calloc(1, sizeof *made);
    if (!made) return KILN_NO_MEMORY();
    made->context = context;
    pthread_mutex_init(&made->opening, NULL);
    const char **shipped = kiln_arena_split(&made->arena, context->options.shipped, ":");
    int count = 1;
    while (shipped && shipped[count - 1]) count++;
    made->files = kiln_arena_alloc(&made->arena, (size_t)count + 1, sizeof *made->files);
    if (!shipped || !made->files) return KILN_NO_MEMORY();
    made->count = count;
    made->files[STORE_USER].path = context->options.database;
    for (int i = 1; i < count; i++) made->files[i].path = shipped[i - 1];

    char pretuned[PATH_MAX];
    if (!find_pretuned(pretuned)) return KILN_OK;
    made->files[made->count++].path = kiln_arena_text(&made->arena, pretuned);
    return made->files[count].path ? KILN_OK : KILN_NO_MEMORY();
}

void kiln_store_destroy(struct store *store) {
    if (!store) return;
    for (int i = 0; i < store->count; i++) kiln_tunedb_close(store->files[i].db);
    pthread_mutex_destroy(&store->opening);
    kiln_arena_free(&store->arena);
    free(store);
}

int kiln_store_count(struct store *store) { return store->count; }

const char *kiln_store_path(struct store *store, int which) { return store->files[which].path; }

const char *kiln_store_unreadable(struct store *store) {
    for (int i = 0; i < store->count; i++)
        if (kiln_now() < store->files[i].read_again) return store->files[i].path;
    return NULL;
}

/* Whether `status` is a success. If it is trouble with the file, that sets when to try `again`. */
static bool went_well(struct store *store, struct file *file, kiln_status status,
                      _Atomic double *again) {
    if (status == KILN_ERROR_IO) *again = INFINITY;
    if (status == KILN_ERROR_UNAVAILABLE) *again = kiln_now() + LOCKED_SECONDS;
    if (status && !(atomic_fetch_or(&file->warned, 1U << status) & 1U << status))
        kiln_log(store->context, KILN_LOG_WARNING, "%s; going on without it", kiln_last_error());
    return status == KILN_OK;
}

static struct file *open_file(struct store *store, int which, bool create) {
    struct file *file = &store->files[which];
    enum tunedb_access how = which == STORE_USER ? TUNEDB_WRITE : TUNEDB_SHIPPED;
    pthread_mutex_lock(&store->opening);
    bool usable = *file->path && kiln_now() >= file->read_again;
    if (usable && !file->db && which == STORE_USER && !create)
        usable = access(file->path, F_OK) == 0 || errno != ENOENT;
    kiln_status status =
        usable && !file->db
            ? kiln_tunedb_open_within(file->path, how, store->context->lock_seconds, &file->db)
            : KILN_OK;
    pthread_mutex_unlock(&store->opening);
    return usable && went_well(store, file, status, &file->read_again) ? file : NULL;
}

static struct file *readable(struct store *store, int which) {
    return open_file(store, which, false);
}

static struct file *writable(struct store *store) {
    struct file *file = open_file(store, STORE_USER, true);
    return file && kiln_now() >= file->write_again ? file : NULL;
}

#define READ(file, call) ((file) && went_well(store, file, call, &(file)->read_again))
#define WRITE(file, call) ((file) && went_well(store, file, call, &(file)->write_again))

struct shape_key kiln_shape_key(const struct device *device, const struct binding *binding) {
    return (struct shape_key){binding->key, device->model,   binding->space_version,
                              binding->op,  binding->family, binding->scale};
}

struct winner kiln_store_winner(struct store *store, int which, const struct shape_key *shape,
                                struct arena *arena) {
    struct file *file = readable(store, which);
    struct winner winner;
    return READ(file, kiln_tunedb_winner(file->db, shape, arena, &winner)) ? winner
                                                                           : (struct winner){0};
}

struct winners kiln_store_winners(struct store *store, int which, struct arena *arena) {
    struct file *file = readable(store, which);
    struct winners winners;
    return READ(file, kiln_tunedb_winners(file->db, NULL, arena, &winners)) ? winners
                                                                            : (struct winners){0};
}

struct trials kiln_store_trials(struct store *store, const struct shape_key *shape,
                                struct arena *arena) {
    struct file *file = readable(store, STORE_USER);
    struct trials trials;
    return READ(file, kiln_tunedb_trials(file->db, shape, false, arena, &trials))
               ? trials
               : (struct trials){0};
}

/* The simulator's timings say nothing about a GPU. */
static bool is_simulator(const char *device) { return strncmp(device, "sim:", 4) == 0; }

int kiln_store_relatives(struct store *store, const struct shape_key *shape, struct arena *arena,
                         struct relative relatives[STORE_RELATIVES]) {
    int count = 0;
    for (int which = 0; which < store->count; which++) {
        struct file *file = readable(store, which);
        struct winners found = {0};
        if (!READ(file, kiln_tunedb_relatives(file->db, shape, arena, &found))) continue;
        for (int i = 0; i < found.count; i++) {
            const struct shape_key *other = &found.items[i].shape;
            struct relative next = {found.items[i], {0}, fabs(other->scale - shape->scale)};
            if (is_simulator(other->device) != is_simulator(shape->device)) continue;
            if (strcmp(other->key, shape->key) != 0) next.distance += OTHER_KEY;
            if (strcmp(other->device, shape->device) != 0) next.distance += OTHER_DEVICE;
            if (!READ(file, kiln_tunedb_trials(file->db, other, true, arena, &next.finalists)))
                break;
            int at = count < STORE_RELATIVES ? count++ : count;
            for (; at > 0 && relatives[at - 1].distance > next.distance; at--)
                if (at < STORE_RELATIVES) relatives[at] = relatives[at - 1];
            if (at < STORE_RELATIVES) relatives[at] = next;
        }
    }
    return count;
}

bool kiln_store_binary(struct store *store, const char *key, struct arena *arena,
                       struct binary *binary) {
    for (int which = 0; which < store->count; which++) {
        struct file *file = readable(store, which);
        if (READ(file, kiln_tunedb_binary(file->db, key, arena, binary)) && binary->bytes)
            return true;
    }
    return false;
}

bool kiln_store_put_winner(struct store *store, const struct winner *winner,
                           const struct trials *trials, bool replace) {
    struct file *file = writable(store);
    return WRITE(file, kiln_tunedb_put_winner(file->db, winner, trials, replace));
}

static kiln_status put_binaries(struct tunedb *db, const struct binary *binaries, int count,
                                double limit) {
    kiln_status status = KILN_OK;
    KILN_TRY(kiln_tunedb_begin(db));
    for (int i = 0; !status && i < count; i++)
        status = kiln_tunedb_put_binary(db, &binaries[i], limit);
    return kiln_tunedb_conclude(db, status);
}

void kiln_store_put_binaries(struct store *store, const struct binary *binaries, int count) {
    struct file *file = writable(store);
    (void)WRITE(file, put_binaries(file->db, binaries, count, store->context->binary_limit));
}

static kiln_status put_misses(struct tunedb *db, const struct miss *misses, int count) {
    kiln_status status = KILN_OK;
    KILN_TRY(kiln_tunedb_begin(db));
    for (int i = 0; !status && i < count; i++) status = kiln_tunedb_put_miss(db, &misses[i], false);
    return kiln_tunedb_conclude(db, status);
}

void kiln_store_put_misses(struct store *store, const struct miss *misses, int count) {
    struct file *file = writable(store);
    (void)WRITE(file, put_misses(file->db, misses, count));
}

int kiln_store_lease(struct store *store, const struct shape_key *shape, enum lease_kind kind,
                     double seconds) {
    struct file *file = writable(store);
    return file ? kiln_tunedb_lease(file->db, shape, kind, seconds) : -1;
}
