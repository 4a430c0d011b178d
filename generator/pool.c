#include "generator/pool.h"

#include "base/system.h"

#include <pthread.h>
#include <stdlib.h>

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct order *queue, **tail; /* those not yet begun */
    double deadline;
    bool stopping;
    int ran, worker_count, cores;
    pthread_t workers[];
};

/* Takes the next order that may begin off the queue. These two have the lock held. */
static struct order *take(struct pool *pool) {
    bool late = kiln_now() > pool->deadline;
    struct order **link = &pool->queue;
    while (*link && late && !(*link)->awaited) link = &(*link)->next;
    struct order *order = *link;
    if (order) *link = order->next;
    if (order && !order->next) pool->tail = link;
    return order;
}

static void fulfil(struct pool *pool, struct order *order) {
    order->state = ORDER_BEGUN;
    pool->ran++;
    pthread_mutex_unlock(&pool->lock);
    order->status = kiln_build_binary(&order->build);
    if (order->status) order->message = kiln_arena_text(&order->build.arena, kiln_last_error());
    pthread_mutex_lock(&pool->lock);
    order->state = ORDER_DONE;
    pthread_cond_broadcast(&pool->changed);
}

static void *work(void *argument) {
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        struct order *order = take(pool);
        if (order)
            fulfil(pool, order);
        else
            pthread_cond_wait(&pool->changed, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

kiln_status kiln_pool_start(double deadline, struct pool **pool) {
    int cores = kiln_most_compilers();
    struct pool *made = *pool = calloc(1, sizeof *made + (size_t)cores * sizeof(pthread_t));
    if (!made) return KILN_NO_MEMORY();
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    made->tail = &made->queue;
    made->deadline = deadline;
    made->cores = cores;
    return KILN_OK;
}

void kiln_pool_submit(struct pool *pool, struct order *order) {
    pthread_mutex_lock(&pool->lock);
    *pool->tail = order;
    pool->tail = &order->next;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    if (pool->worker_count < pool->cores)
        pool->worker_count += kiln_start_compiler(work, pool, &pool->workers[pool->worker_count]);
}

bool kiln_pool_begun(struct pool *pool, const struct order *order) {
    pthread_mutex_lock(&pool->lock);
    bool begun = order->state != ORDER_QUEUED;
    pthread_mutex_unlock(&pool->lock);
    return begun;
}

kiln_status kiln_pool_wait(struct pool *pool, struct order *order) {
    pthread_mutex_lock(&pool->lock);
    order->awaited = true;
    pthread_cond_broadcast(&pool->changed);
    while (order->state != ORDER_DONE) {
        if (pool->worker_count)
            pthread_cond_wait(&pool->changed, &pool->lock);
        else /* no thread could be started */
            fulfil(pool, take(pool));
    }
    pthread_mutex_unlock(&pool->lock);
    if (order->status == KILN_OK) return KILN_OK;
    return order->message ? KILN_FAIL(order->status, "%s", order->message) : KILN_NO_MEMORY();
}

int kiln_pool_stop(struct pool *pool) {
    if (!pool) return 0;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i], NULL);
    int ran = pool->ran;
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
    return ran;
}
