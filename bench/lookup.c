/* How long the database takes to answer with 100,000 winners in it. Needs no GPU. */
#include "base/summary.h"
#include "base/system.h"
#include "bench/must.h"
#include "tunedb/tunedb.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINNERS = 100000, BUCKETS = 20, TRIALS = 8, SAMPLES = 2001 };

static struct shape_key shape_of(int number, struct arena *arena) {
    int bucket = number % BUCKETS, channels = number / BUCKETS;
    const char *family = kiln_arena_format(
        arena, "conv.forward Ci=%d Co=128 V=27 dtype=f16 with=schedule", channels);
    const char *key =
        kiln_arena_format(arena, "conv.forward N=%d M=%d Ci=%d Co=128 V=27 dtype=f16 with=schedule",
                          1 << bucket, 1 << bucket, channels);
    return (struct shape_key){key, "NVIDIA H100 80GB HBM3", 2, "conv.forward", family, bucket};
}

static void fill(struct tunedb *db, struct arena *arena) {
    struct trial trials[TRIALS];
    for (int i = 0; i < TRIALS; i++)
        trials[i] = (struct trial){
            .config = kiln_arena_format(arena, "engine=mma,tile_m=128,tile_n=64,split_k=%d", i),
            .finalist = i < 4,
            .microseconds = 100 + i};
    must(kiln_tunedb_begin(db));
    for (int i = 0; i < WINNERS; i++) {
        struct winner winner = {.shape = shape_of(i, arena),
                                .config = trials[0].config,
                                .fingerprint = "0123456789abcdef0123456789abcdef",
                                .binary = "0123456789abcdef0123456789abcdef",
                                .target = "",
                                .microseconds = 100};
        winner.problem = winner.shape.key;
        must(kiln_tunedb_put_winner(db, &winner, &(struct trials){trials, TRIALS}, false));
    }
    must(kiln_tunedb_conclude(db, KILN_OK));
}

static void hit(struct tunedb *db, const struct shape_key *shape, struct arena *arena) {
    struct winner winner;
    must(kiln_tunedb_winner(db, shape, arena, &winner));
}

/* As the store does it. */
static void nearest(struct tunedb *db, const struct shape_key *shape, struct arena *arena) {
    struct winners winners;
    struct trials trials;
    must(kiln_tunedb_relatives(db, shape, arena, &winners));
    for (int i = 0; i < winners.count; i++)
        must(kiln_tunedb_trials(db, &winners.items[i].shape, true, arena, &trials));
}

int main(int argc, char **argv) {
    if (argc != 2 || access(argv[1], F_OK) == 0) {
        fprintf(stderr, "usage: %s DATABASE, a file that does not exist yet\n", argv[0]);
        return 2;
    }
    struct arena arena = {0};
    struct tunedb *db = NULL;
    must(kiln_tunedb_open(argv[1], TUNEDB_WRITE, &db));
    fill(db, &arena);
    kiln_tunedb_close(db);
    double start = kiln_now(), samples[SAMPLES];
    must(kiln_tunedb_open(argv[1], TUNEDB_WRITE, &db));
    printf("opening: %.0f us\n", 1e6 * (kiln_now() - start));
    for (int way = 0; way < 2; way++) {
        for (int i = 0; i < SAMPLES; i++) {
            struct shape_key shape = shape_of(i * 7919 % WINNERS, &arena);
            start = kiln_now();
            (way ? nearest : hit)(db, &shape, &arena);
            samples[i] = 1e6 * (kiln_now() - start);
        }
        double median = kiln_summarize(samples, SAMPLES).median;
        printf("%s: median %.0f us, 99th percentile %.0f us\n",
               way ? "the nearest winners and their finalists" : "a winner", median,
               samples[SAMPLES * 99 / 100]);
    }
    kiln_tunedb_close(db);
    kiln_arena_free(&arena);
    return 0;
}
