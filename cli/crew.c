/* Keeps each device busy with the agenda's chores, and shows how far they have got. */
#include "base/system.h"
#include "cli/errand.h"

#include <math.h>
#include <poll.h>
#include <string.h>

enum { TICK_MILLISECONDS = 200, BAR_WIDTH = 20 };

struct hand {
    struct chore *chore; /* NULL while it is idle */
    struct errand errand;
    double began;
    bool warned;
};

struct crew {
    struct invocation *call;
    struct agenda *agenda;
    struct hand *hands; /* by seat */
    struct pollfd *polls;
    double deadline;
    bool halted; /* no further chore is begun */

    int total, finished;
    double seconds_spent; /* on those finished */
};

static bool may_take(const struct agenda *agenda, int seat, const struct chore *chore) {
    return !(chore->failed_seats >> seat & 1) &&
           (!chore->model || strcmp(chore->model, agenda->seats[seat].device.model) == 0);
}

/* Keys with no winner come first, so that a short budget covers as many as it can. */
static struct chore *next_chore(const struct agenda *agenda, int seat) {
    struct chore *found = NULL;
    for (struct chore *chore = agenda->chores; chore < agenda->chores + agenda->count; chore++) {
        if (chore->state != CHORE_LEFT || !may_take(agenda, seat, chore)) continue;
        if (!chore->stored.config) return chore;
        if (!found) found = chore;
    }
    return found;
}

/* A search that could not even begin may be the fault of its GPU, which another job may have
 * filled.
 */
static bool pass_on(struct crew *crew, int seat) {
    struct hand *hand = &crew->hands[seat];
    kiln_status status = hand->errand.status;
    bool other = false;
    if (json_object_size(hand->errand.verdicts) ||
        (status != KILN_ERROR_DEVICE && status != KILN_ERROR_MEMORY &&
         status != KILN_ERROR_UNAVAILABLE))
        return false;
    hand->chore->failed_seats |= UINT64_C(1) << seat;
    for (int i = 0; i < crew->agenda->seat_count; i++)
        other |= may_take(crew->agenda, i, hand->chore);
    if (!other) return false;
    if (!hand->warned)
        kiln_log(crew->call->context, KILN_LOG_WARNING, "%s is leaving work to the others: %s",
                 hand->errand.seat->name, hand->errand.message);
    hand->warned = true;
    hand->chore->state = CHORE_LEFT;
    return true;
}

static void finish(struct crew *crew, const struct hand *hand) {
    const struct errand *errand = &hand->errand;
    struct chore *chore = hand->chore;
    const char *effort = json_string_value(json_object_get(errand->report, "effort"));
    bool cut = effort && strcmp(effort, cli_effort_names[EFFORT_BRIEF]) == 0;
    chore->state = errand->status ? CHORE_FAILED : cut ? CHORE_CUT_SHORT : CHORE_TUNED;
    chore->status = errand->status;
    chore->failure = kiln_arena_text(&crew->call->arena, chore->status ? errand->message : "");
    chore->report = json_incref(errand->report);
    if (!errand->lone) json_object_del(chore->report, "trials");
    if (chore->status && !errand->lone)
        kiln_log(crew->call->context, KILN_LOG_WARNING, "on %s, %s was not tuned: %s",
                 errand->seat->name, chore->key, errand->message);
    crew->halted |= chore->status == KILN_ERROR_IO || chore->status == KILN_ERROR_UNAVAILABLE;
    crew->finished++;
    crew->seconds_spent += kiln_now() - hand->began;
}

static void assign(struct crew *crew, int seat) {
    struct hand *hand = &crew->hands[seat];
    bool late = kiln_now() > crew->deadline && !crew->agenda->lone;
    hand->chore = crew->halted || late ? NULL : next_chore(crew->agenda, seat);
    if (!hand->chore) return;
    hand->chore->state = CHORE_RUNNING;
    hand->began = kiln_now();
    hand->errand = (struct errand){.call = crew->call,
                                   .seat = &crew->agenda->seats[seat],
                                   .chore = hand->chore,
                                   .lone = crew->agenda->lone,
                                   .deadline = crew->deadline};
    cli_errand_start(&hand->errand);
}

static void show_progress(const struct crew *crew) {
    char bar[BAR_WIDTH + 1] = "", estimate[48] = "";
    const char *news = "";
    double under_way = 0;
    int busy = 0;
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = i < BAR_WIDTH * crew->finished / crew->total ? '#' : '.';
    for (const struct hand *hand = crew->hands; hand < crew->hands + crew->agenda->seat_count;
         hand++) {
        if (!hand->chore) continue;
        if (!busy++) news = hand->errand.progress;
        under_way += kiln_now() - hand->began;
    }
    if (crew->finished && busy) {
        double work = (crew->total - crew->finished) * crew->seconds_spent / crew->finished;
        long left = lround(fmax(fmin((work - under_way) / busy, crew->deadline - kiln_now()), 1));
        snprintf(estimate, sizeof estimate, ", %ld:%02ld:%02ld left", left / 3600, left / 60 % 60,
                 left % 60);
    }
    if (crew->total > 1)
        kiln_log(crew->call->context, KILN_LOG_PROGRESS, "[%s] %d/%d%s  %s", bar, crew->finished,
                 crew->total, estimate, news);
    else if (*news)
        kiln_log(crew->call->context, KILN_LOG_PROGRESS, "%s", news);
}

/* Waits for a tick at most. False if every hand is idle. */
static bool attend(struct crew *crew) {
    int count = crew->agenda->seat_count, busy = 0;
    for (int i = 0; i < count; i++) {
        const struct hand *hand = &crew->hands[i];
        if (!hand->chore) assign(crew, i);
        int events = hand->chore && !hand->errand.over ? hand->errand.attempt.child.events : -1;
        crew->polls[i] = (struct pollfd){.fd = events, .events = POLLIN};
        busy += hand->chore != NULL;
    }
    if (!busy) return false;
    show_progress(crew);
    double before = kiln_now();
    poll(crew->polls, (nfds_t)count, TICK_MILLISECONDS);
    /* Time for which the whole job was suspended is no config's fault. */
    double waited = fmin(kiln_now() - before, 2e-3 * TICK_MILLISECONDS);
    for (int i = 0; i < count; i++) {
        struct hand *hand = &crew->hands[i];
        if (!hand->chore) continue;
        if (!hand->errand.over) cli_errand_attend(&hand->errand, crew->polls[i].revents, waited);
        if (!hand->errand.over) continue;
        if (!pass_on(crew, i)) finish(crew, hand);
        cli_errand_free(&hand->errand);
        hand->chore = NULL;
    }
    return true;
}

kiln_status cli_work(struct invocation *call, struct agenda *agenda) {
    size_t count = (size_t)agenda->seat_count;
    struct crew crew = {.call = call,
                        .agenda = agenda,
                        .hands = kiln_arena_alloc(&call->arena, count, sizeof *crew.hands),
                        .polls = kiln_arena_alloc(&call->arena, count, sizeof *crew.polls),
                        .deadline = call->budget > 0 ? kiln_now() + call->budget : INFINITY};
    if (!crew.hands || !crew.polls) return KILN_NO_MEMORY();
    for (int i = 0; i < agenda->count; i++) crew.total += agenda->chores[i].state == CHORE_LEFT;
    while (crew.total && attend(&crew)) continue;
    return KILN_OK;
}
