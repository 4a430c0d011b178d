/* An op's estimate finds the right region of its space, but seldom the best point in it. So a
 * normal search starts from the top of the ranking and then climbs: it tries every config that is
 * one knob away from one of the leaders, until none of those is left. */
#include "runtime/roster.h"

#include <limits.h>
#include <math.h>
#include <string.h>

enum { LEADERS = 3, MOST_TRIALS = 192, NEIGHBOURING_BUCKETS = 2 };

/* How much of the ranking a search starts with. A brief one is bounded by its time instead. */
static const int TOP_RANKED[] = {
    [EFFORT_BRIEF] = 48, [EFFORT_QUICK] = 24, [EFFORT_NORMAL] = 24, [EFFORT_EXHAUSTIVE] = INT_MAX};

/* The config's rank, or -1 if it is not legal. */
static int rank_of(const struct roster *roster, const char *config) {
    for (int rank = 0; rank < roster->ranked.count; rank++)
        if (strcmp(roster->ranked.items[rank], config) == 0) return rank;
    return -1;
}

static void call(struct roster *roster, int rank) {
    if (rank < 0 || roster->called[rank]) return;
    roster->called[rank] = true;
    roster->queue.items[roster->queue.count++] = roster->ranked.items[rank];
}

/* The distance counts from where the binaries were chosen, or a tiny first call would be handed on
 * to every size. */
static void look_for_lender(struct roster *roster, const struct shape_key *shape,
                            const struct relative *relatives, int count) {
    for (int i = 0; i < count && !roster->borrows; i++) {
        const struct winner *winner = &relatives[i].winner;
        roster->borrowed_scale = winner->searched_scale;
        roster->borrows = strcmp(winner->shape.device, shape->device) == 0 &&
                          fabs(winner->searched_scale - shape->scale) <= NEIGHBOURING_BUCKETS;
    }
}

kiln_status kiln_roster_open(const struct device *device, const struct binding *binding,
                             const struct mandate *mandate, struct arena *arena,
                             struct roster *roster) {
    *roster = (struct roster){.effort = mandate->effort};
    KILN_TRY(kiln_generate_configs(device->context->generator, binding, &device->target, arena,
                                   &roster->ranked));
    roster->called = kiln_arena_alloc(arena, (size_t)roster->ranked.count, sizeof(bool));
    roster->queue.items = kiln_arena_alloc(arena, (size_t)roster->ranked.count, sizeof(char *));
    if (!roster->called || !roster->queue.items) return KILN_NO_MEMORY();
    for (int i = 0; i < mandate->verdicts.count; i++) {
        int rank = rank_of(roster, mandate->verdicts.items[i].config);
        if (rank < 0 || roster->called[rank])
            return KILN_FAIL(KILN_ERROR_TEMPLATE, "%s changed during the search", binding->op);
        roster->called[rank] = true;
    }

    struct shape_key shape = kiln_shape_key(device, binding);
    struct relative relatives[STORE_RELATIVES];
    int related = kiln_store_relatives(device->context->store, &shape, arena, relatives);
    call(roster, 0);
    for (int i = 0; i < related; i++) {
        call(roster, rank_of(roster, relatives[i].winner.config));
        /* No winner that is legal, under any pins, is replaced without a hearing. */
        const struct shape_key *theirs = &relatives[i].winner.shape;
        if (strcmp(theirs->key, shape.key) != 0 || strcmp(theirs->device, shape.device) != 0)
            continue;
        roster->essential = roster->queue.count;
        if (!roster->incumbent.config) roster->incumbent = relatives[i].winner;
    }
    for (int i = 0; related && i < relatives[0].finalists.count; i++)
        call(roster, rank_of(roster, relatives[0].finalists.items[i].config));
    for (int rank = 0; rank < roster->ranked.count && rank < TOP_RANKED[mandate->effort]; rank++)
        call(roster, rank);
    if (mandate->effort == EFFORT_BRIEF && !mandate->replace)
        look_for_lender(roster, &shape, relatives, related);
    return KILN_OK;
}

bool kiln_roster_bars_incumbent(const struct roster *roster) {
    return roster->incumbent.config && rank_of(roster, roster->incumbent.config) < 0;
}

/* Where `config` sets the knob that `setting` does, or NULL. Both are spelt "knob=value,...". */
static const char *same_knob(const char *config, const char *setting) {
    size_t name = strcspn(setting, "=") + 1;
    for (; *config; config += strspn(config, ",")) {
        if (strncmp(config, setting, name) == 0) return config;
        config += strcspn(config, ",");
    }
    return NULL;
}

/* A knob that only one of them has does not count, so another strategy is one step away too. */
static bool one_knob_apart(const char *config, const char *other) {
    int differences = 0;
    for (; *config && differences < 2; config += strspn(config, ",")) {
        size_t length = strcspn(config, ",");
        const char *theirs = same_knob(other, config);
        differences +=
            theirs && (strcspn(theirs, ",") != length || strncmp(theirs, config, length) != 0);
        config += length;
    }
    return differences == 1;
}

/* The fastest trial that is slower than `ahead`, which may be NULL. */
static const struct trial *next_fastest(const struct trials *trials, const struct trial *ahead) {
    const struct trial *best = NULL;
    for (const struct trial *trial = trials->items; trial < trials->items + trials->count; trial++)
        if (!trial->rejection && (!ahead || trial->microseconds > ahead->microseconds) &&
            (!best || trial->microseconds < best->microseconds))
            best = trial;
    return best;
}

/* The configs of one strategy tend to fail together, and an op's first knob is its broadest. */
static void call_each_strategy(struct roster *roster) {
    const struct configs *queue = &roster->queue;
    for (int rank = 0; rank < roster->ranked.count; rank++) {
        const char *config = roster->ranked.items[rank];
        size_t length = strcspn(config, ",") + 1;
        int i = 0;
        while (i < queue->count && strncmp(queue->items[i], config, length) != 0) i++;
        if (i == queue->count) call(roster, rank);
    }
}

bool kiln_roster_extend(struct roster *roster, const struct trials *trials) {
    int before = roster->queue.count, room = MOST_TRIALS - trials->count;
    const struct trial *leader = next_fastest(trials, NULL);
    if (!leader) call_each_strategy(roster); /* none is right yet */
    if (!leader && roster->effort != EFFORT_BRIEF)
        for (int rank = 0; rank < roster->ranked.count && roster->queue.count - before < room;
             rank++)
            call(roster, rank);
    for (int place = 0; leader && place < LEADERS && roster->effort == EFFORT_NORMAL; place++) {
        for (int rank = 0; rank < roster->ranked.count && roster->queue.count - before < room;
             rank++)
            if (one_knob_apart(leader->config, roster->ranked.items[rank])) call(roster, rank);
        leader = next_fastest(trials, leader);
    }
    return roster->queue.count > before;
}
