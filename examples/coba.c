/* The COBA network of Vogels and Abbott (2005): four in five neurons excite, the rest inhibit, and
 * each has 80 random targets. A step is an op of our own (ops/coba/neurons.lua) and two scatters,
 * and a captured graph replays 100 steps at a time. docs/event.md has the equations and the rates.
 */
#include <kiln/kiln.h>

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifndef OPS
#define OPS "examples/ops"
#endif

enum { TARGETS = 80, STEPS_PER_MS = 10, GRAPH_MS = 10, GRAPH_STEPS = GRAPH_MS * STEPS_PER_MS };
enum { WATCHED = 400, RASTER_MS = 500, RASTER_STEPS = RASTER_MS * STEPS_PER_MS };
enum { V, GE, GI, RESTING, COUNTS, SPIKES, WATCH, MOST_ARGS, MOST_ALLOCATIONS = 32 };

struct settings {
    const char *device, *svg;
    long neurons, ms;
    float coupling; /* a factor on both weights */
};

/* A plan with all that a launch needs. */
struct call {
    kiln_plan *plan;
    kiln_arg args[MOST_ARGS];
    size_t count, bytes;
    void *workspace;
};

struct network {
    struct call neurons, excite, inhibit;
    bool *watched; /* on the device: [GRAPH_STEPS][WATCHED] */
};

static kiln_context *kiln;
static void *allocations[MOST_ALLOCATIONS];
static int allocation_count;

static void must(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "coba: %s\n", kiln_last_error());
    exit(1);
}

static void *on_host(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) exit(1);
    return memory;
}

static void *on_device(size_t bytes) {
    must(kiln_malloc(kiln, bytes, &allocations[allocation_count]));
    return allocations[allocation_count++];
}

static kiln_tensor vector(kiln_dtype dtype, long length, void *data) {
    return (kiln_tensor){.data = data, .dtype = dtype, .rank = 1, .shape = {length}};
}

static kiln_tensor upload(kiln_dtype dtype, long length, const void *host) {
    kiln_tensor tensor = vector(dtype, length, NULL);
    tensor.data = on_device(kiln_tensor_bytes(&tensor));
    must(kiln_copy(kiln, tensor.data, host, kiln_tensor_bytes(&tensor), NULL));
    return tensor;
}

/* Runs an op whose last argument is its one output, and fills that in. */
static void make(const char *problem, kiln_arg *args, size_t count) {
    kiln_tensor *output = &args[count - 1].tensor;
    must(kiln_infer(kiln, problem, args, count));
    output->data = on_device(kiln_tensor_bytes(output));
    must(kiln_run(kiln, problem, args, count, NULL));
}

/* ---- The network ----------------------------------------------------------------------------- */

static void plan(struct call *call, const char *problem) {
    must(kiln_plan_create(kiln, problem, call->args, call->count, NULL, &call->plan));
    must(kiln_plan_workspace(call->plan, call->args, call->count, &call->bytes));
    call->workspace = on_device(call->bytes);
}

static struct call make_neurons(long count, bool *watched) {
    float *zeros = on_host((size_t)count, sizeof *zeros), *v = on_host((size_t)count, sizeof *v);
    for (long i = 0; i < count; i++) v[i] = -60 + (float)(i * 6181 % 10000) / 1000;
    struct call call = {.count = MOST_ARGS,
                        .args = {[V] = {"v", upload(KILN_F32, count, v)},
                                 [GE] = {"ge", upload(KILN_F32, count, zeros)},
                                 [GI] = {"gi", upload(KILN_F32, count, zeros)},
                                 [RESTING] = {"resting", upload(KILN_I32, count, zeros)},
                                 [COUNTS] = {"counts", upload(KILN_I32, count, zeros)},
                                 [SPIKES] = {"spikes", upload(KILN_BOOL, count, zeros)},
                                 [WATCH] = {"watched", vector(KILN_BOOL, WATCHED, watched)}}};
    free(v);
    free(zeros);
    plan(&call, "coba.neurons");
    return call;
}

/* The synapses from `count` neurons, each of whose spikes adds `weight` to a conductance. */
static struct call project(bool *spikes, long count, float weight, kiln_tensor conductance,
                           int seed) {
    char problem[128];
    long all = conductance.shape[0];
    kiln_arg table[] = {{.name = "indices"}, {.name = "layout"}};
    snprintf(problem, sizeof problem, "event.connect n_pre=%ld n_post=%ld n_conn=%d seed=%d", count,
             all, TARGETS, seed);
    make(problem, table, 1);
    snprintf(problem, sizeof problem, "event.prepare n_post=%ld", all);
    make(problem, table, 2);
    struct call call = {.count = 5,
                        .args = {{"spikes", vector(KILN_BOOL, count, spikes)},
                                 {"weight", upload(KILN_F32, 1, &weight)},
                                 table[0],
                                 table[1],
                                 {"post", conductance}}};
    plan(&call, "event.scatter accumulate=true rate=0.002");
    return call;
}

/* A multiple of 16, so that the spikes of the rest are aligned too. */
static long excitatory(long neurons) { return neurons * 4 / 5 / 16 * 16; }

static void build(struct network *net, long neurons, float coupling) {
    const kiln_arg *state = net->neurons.args;
    long first = excitatory(neurons);
    net->watched = on_device(sizeof(bool[GRAPH_STEPS][WATCHED]));
    net->neurons = make_neurons(neurons, net->watched);
    bool *spikes = state[SPIKES].tensor.data;
    net->excite = project(spikes, first, 0.6F * coupling, state[GE].tensor, 1);
    net->inhibit = project(spikes + first, neurons - first, 6.7F * coupling, state[GI].tensor, 2);
}

static kiln_status launch(const struct call *call, kiln_stream stream) {
    return kiln_launch(call->plan, call->args, call->count, call->workspace, call->bytes, stream);
}

static kiln_status take_steps(void *user, kiln_stream stream) {
    struct network *net = user;
    kiln_status status = KILN_OK;
    for (long step = 0; !status && step < GRAPH_STEPS; step++) {
        net->neurons.args[WATCH].tensor.data = net->watched + step * WATCHED;
        status = launch(&net->neurons, stream);
        if (!status) status = launch(&net->excite, stream);
        if (!status) status = launch(&net->inhibit, stream);
    }
    return status;
}

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Keeps the first RASTER_STEPS in `raster`. Returns the seconds that it took. */
static double simulate(struct network *net, long steps, bool raster[][WATCHED]) {
    kiln_graph *graph = NULL;
    must(kiln_graph_create(kiln, take_steps, net, NULL, &graph));
    must(kiln_synchronize(kiln, NULL));
    double start = now();
    for (long step = 0; step < steps; step += GRAPH_STEPS) {
        must(kiln_graph_launch(graph, NULL));
        if (step < RASTER_STEPS)
            must(kiln_copy(kiln, raster[step], net->watched, GRAPH_STEPS * sizeof *raster, NULL));
    }
    must(kiln_synchronize(kiln, NULL));
    double seconds = now() - start;
    kiln_graph_destroy(graph);
    return seconds;
}

/* ---- Results --------------------------------------------------------------------------------- */

static double mean_spikes(const struct network *net, long neurons) {
    int32_t *counts = on_host((size_t)neurons, sizeof *counts);
    double total = 0;
    must(kiln_copy(kiln, counts, net->neurons.args[COUNTS].tensor.data,
                   (size_t)neurons * sizeof *counts, NULL));
    for (long i = 0; i < neurons; i++) total += counts[i];
    free(counts);
    return total / (double)neurons;
}

/* A step is a fifth of a unit wide, and a neuron one unit high. */
static bool draw(const char *path, bool raster[][WATCHED], long steps, long neurons) {
    FILE *svg = fopen(path, "w");
    if (!svg) return false;
    long width = steps / 5, apart = neurons / WATCHED;
    fprintf(
        svg,
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='-20 -30 1040 %d' "
        "font-family='sans-serif' font-size='13'>\n"
        "<rect x='-20' y='-30' width='100%%' height='100%%' fill='white'/>\n"
        "<text y='-10'>One in %ld of %ld neurons: excitatory in red, inhibitory in blue</text>\n"
        "<rect width='%ld' height='%d' fill='none' stroke='gray'/>\n",
        WATCHED + 60, apart, neurons, width, WATCHED);
    for (long ms = 0; ms * STEPS_PER_MS <= steps; ms += 100)
        fprintf(svg, "<text x='%ld' y='%d' text-anchor='%s'>%ld ms</text>\n", 2 * ms, WATCHED + 18,
                ms < RASTER_MS ? "start" : "end", ms);
    for (int n = 0; n < WATCHED; n++) {
        fprintf(svg, "<path stroke='%s' d='", n * apart < excitatory(neurons) ? "#c33" : "#26b");
        for (long step = 0; step < steps; step++)
            if (raster[step][n]) fprintf(svg, "M%.1f %dv1", (double)step / 5, n);
        fputs("'/>\n", svg);
    }
    fputs("</svg>\n", svg);
    bool failed = ferror(svg);
    return fclose(svg) == 0 && !failed;
}

/* ---- The command ----------------------------------------------------------------------------- */

/* -1 for anything but a number up to 10^8. */
static double number(const char *text) {
    char *end = NULL;
    double value = strtod(text, &end);
    return end > text && !*end && value >= 0 && value <= 1e8 ? value : -1;
}

static bool read_flags(char **words, struct settings *s) {
    for (; words[0] && words[1]; words += 2) {
        if (strcmp(*words, "--device") == 0)
            s->device = words[1];
        else if (strcmp(*words, "--svg") == 0)
            s->svg = words[1];
        else if (strcmp(*words, "--neurons") == 0)
            s->neurons = (long)number(words[1]);
        else if (strcmp(*words, "--ms") == 0)
            s->ms = (long)number(words[1]);
        else if (strcmp(*words, "--coupling") == 0)
            s->coupling = (float)number(words[1]);
        else
            return false;
    }
    return !*words && s->neurons >= 4000 && s->neurons <= 400000 && s->ms > 0 &&
           s->ms % GRAPH_MS == 0 && s->coupling >= 0;
}

int main(int argc, char **argv) {
    static bool raster[RASTER_STEPS][WATCHED];
    struct settings s = {
        .device = "cuda", .svg = "coba.svg", .neurons = 4000, .ms = 1000, .coupling = 1};
    if (!read_flags(argv + (argc > 0), &s)) {
        fputs("usage: coba [--device cuda|cpu|sim] [--neurons N] [--ms T] [--coupling X] [--svg "
              "FILE]\n"
              "N is from 4000 to 400000, T is a multiple of 10, and X scales the weights\n",
              stderr);
        return 2;
    }
    must(kiln_context_create(
        &(kiln_options){.size = sizeof(kiln_options), .device = s.device, .op_path = OPS}, &kiln));

    struct network net;
    long steps = s.ms * STEPS_PER_MS;
    build(&net, s.neurons, s.coupling);
    double seconds = simulate(&net, steps, raster);
    printf("%ld neurons for %ld ms on %s: %.1f Hz, in %.3f s (%.1f us a step)\n", s.neurons, s.ms,
           s.device, 1e3 * mean_spikes(&net, s.neurons) / (double)s.ms, seconds,
           1e6 * seconds / (double)steps);
    bool drawn = draw(s.svg, raster, steps < RASTER_STEPS ? steps : RASTER_STEPS, s.neurons);
    if (!drawn) fprintf(stderr, "coba: cannot write %s: %s\n", s.svg, strerror(errno));

    kiln_plan_destroy(net.neurons.plan);
    kiln_plan_destroy(net.excite.plan);
    kiln_plan_destroy(net.inhibit.plan);
    while (allocation_count) must(kiln_free(kiln, allocations[--allocation_count]));
    kiln_context_destroy(kiln);
    return !drawn;
}
