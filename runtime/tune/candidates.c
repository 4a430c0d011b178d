/* An op's estimate finds the right region of its space, but seldom the best point in it. So a
 * normal search starts from the top of the ranking and then climbs: it tries every config that is
 * one knob away from one of the leaders, until none of those is left. A brief one does the same
 * while its time lasts. A first pass takes a third of the compiles, and mostly ends within 1%. */
#include "runtime/tune/candidates.h"

#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/param.h>

enum { LEADERS = 3, ENVOYS = 8, MOST_TRIALS = 192, NEIGHBOURING_BUCKETS = 2 };

/* A first pass starts with the top of the ranking. It climbs only so far down that, and farther as
 * its leader's rank shows the ranking to be off. */
enum { FIRST_PASS_TOP = 8, FIRST_PASS_REACH = 128, REACH_PER_RANK = 4 };

/* How much of the ranking a search starts with. */
static const int TOP_RANKED[] = {
    [EFFORT_BRIEF] = 32, [EFFORT_QUICK] = 24, [EFFORT_NORMAL] = 24, [EFFORT_EXHAUSTIVE] = INT_MAX};

int kiln_configs_find(const struct configs *configs, const char *config) {
    for (int i = 0; i < configs->count; i++)
        if (strcmp(configs->items[i], config) == 0) return i;
    return -1;
}

/* The config's rank, or -1 if it is not legal. */
static int rank_of(const struct candidates *candidates, const char *config) {
    return kiln_configs_find(&candidates->ranked, config);
}

static void enqueue(struct candidates *candidates, int rank) {
    if (rank < 0 || candidates->queued[rank]) return;
    candidates->queued[rank] = true;
    candidates->queue.items[candidates->queue.count++] = candidates->ranked.items[rank];
}

/* The distance counts from where the binaries were chosen, or a tiny first call would be handed on
 * to every size. */
static void look_for_neighbour(struct candidates *candidates, const struct shape_key *shape,
                               const struct relative *relatives, int count) {
    for (int i = 0; i < count && !candidates->borrows; i++) {
        const struct winner *winner = &relatives[i].winner;
        candidates->borrowed_scale = winner->searched_scale;
        candidates->borrows = strcmp(winner->shape.device, shape->device) == 0 &&
                              fabs(winner->searched_scale - shape->scale) <= NEIGHBOURING_BUCKETS;
    }
}

kiln_status kiln_candidates_open(const struct device_scope *scope, const struct binding *binding,
                                 const struct search_request *request, struct arena *arena,
                                 struct candidates *candidates) {
    *candidates = (struct candidates){.effort = request->effort, .first_pass = request->first_pass};
    if (request->ranked)
        candidates->ranked = *request->ranked;
    else
        KILN_TRY(kiln_generate_configs(scope->context->generator, binding, &scope->device->target,
                                       arena, &candidates->ranked));
    candidates->queued = kiln_arena_alloc(arena, (size_t)candidates->ranked.count, sizeof(bool));
    candidates->queue.items =
        kiln_arena_alloc(arena, (size_t)candidates->ranked.count, sizeof(char *));
    if (!candidates->queued || !candidates->queue.items) return KILN_NO_MEMORY();
    for (int i = 0; i < request->verdicts.count; i++) {
        int rank = rank_of(candidates, request->verdicts.items[i].config);
        if (rank < 0 || candidates->queued[rank])
            return KILN_FAIL(KILN_ERROR_TEMPLATE, "%s changed during the search", binding->op);
        candidates->queued[rank] = true;
    }

    struct shape_key shape = kiln_shape_key(scope->device, binding);
    struct relative relatives[STORE_RELATIVES];
    int related = kiln_store_relatives(scope->context->store, &shape, arena, relatives);
    enqueue(candidates, 0);
    for (int i = 0; i < related; i++) {
        enqueue(candidates, rank_of(candidates, relatives[i].winner.config));
        /* No winner that is legal, under any pins, is replaced untried. */
        const struct shape_key *theirs = &relatives[i].winner.shape;
        if (strcmp(theirs->key, shape.key) != 0 || strcmp(theirs->device, shape.device) != 0)
            continue;
        candidates->essential = candidates->queue.count;
        if (!candidates->incumbent.config) candidates->incumbent = relatives[i].winner;
    }
    for (int i = 0; related && i < relatives[0].finalists.count; i++)
        enqueue(candidates, rank_of(candidates, relatives[0].finalists.items[i].config));
    int top = request->first_pass ? FIRST_PASS_TOP : TOP_RANKED[request->effort];
    for (int rank = 0; rank < candidates->ranked.count && rank < top; rank++)
        enqueue(candidates, rank);
    if (request->effort == EFFORT_BRIEF && !request->replace)
        look_for_neighbour(candidates, &shape, relatives, related);
    return KILN_OK;
}

bool kiln_candidates_bars_incumbent(const struct candidates *candidates) {
    return candidates->incumbent.config && rank_of(candidates, candidates->incumbent.config) < 0;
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

/* An op's first knob is its broadest. */
static bool same_strategy(const char *config, const char *other) {
    return strncmp(config, other, strcspn(config, ",") + 1) == 0;
}

/* A strategy that shares no further knob with the leader is one step away as a whole, and would use
 * up the trials. So another strategy sends only its best-ranked neighbours. */
static bool is_step(const struct configs *ranked, int rank, const char *leader) {
    const char *config = ranked->items[rank];
    if (!one_knob_apart(leader, config)) return false;
    if (same_strategy(leader, config)) return true;
    int ahead = 0;
    for (int i = 0; i < rank && ahead < ENVOYS; i++)
        ahead +=
            same_strategy(config, ranked->items[i]) && one_knob_apart(leader, ranked->items[i]);
    return ahead < ENVOYS;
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

/* The configs of one strategy tend to fail together. */
static void enqueue_each_strategy(struct candidates *candidates) {
    const struct configs *queue = &candidates->queue;
    for (int rank = 0; rank < candidates->ranked.count; rank++) {
        const char *config = candidates->ranked.items[rank];
        int i = 0;
        while (i < queue->count && !same_strategy(config, queue->items[i])) i++;
        if (i == queue->count) enqueue(candidates, rank);
    }
}

bool kiln_candidates_extend(struct candidates *candidates, const struct trials *trials) {
    int before = candidates->queue.count, room = MOST_TRIALS - trials->count;
    const struct trial *leader = next_fastest(trials, NULL);
    bool climbs = candidates->effort == EFFORT_NORMAL ||
                  (candidates->effort == EFFORT_BRIEF && !candidates->borrows);
    int leaders = candidates->first_pass ? 1 : climbs ? LEADERS : 0;
    if (!leader) enqueue_each_strategy(candidates); /* none is right yet */
    if (!leader && candidates->effort != EFFORT_BRIEF)
        for (int rank = 0;
             rank < candidates->ranked.count && candidates->queue.count - before < room; rank++)
            enqueue(candidates, rank);
    int reach = candidates->ranked.count;
    if (candidates->first_pass && leader)
        reach = MIN(reach, FIRST_PASS_REACH + REACH_PER_RANK * rank_of(candidates, leader->config));
    for (int place = 0; leader && place < leaders; place++) {
        for (int rank = 0; rank < reach && candidates->queue.count - before < room; rank++)
            if (is_step(&candidates->ranked, rank, leader->config)) enqueue(candidates, rank);
        leader = next_fastest(trials, leader);
    }
    return candidates->queue.count > before;
}
