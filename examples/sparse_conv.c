/* Convolves features over a hollow ball of voxels, and checks the result on the cpu device.
 *
 * usage: sparse_conv [DEVICE [RADIUS]] */
#include <kiln/kiln.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHANNELS = 32, TAPS = 27 };
enum { COORDS, NEIGHBOR, INPUT, WEIGHT, OUTPUT, TENSORS };

static void must(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "%s\n", kiln_last_error());
    exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) exit(1);
    return memory;
}

static int32_t *hollow_ball(int radius, int64_t *voxels) {
    int32_t *coords = allocate(3 * (size_t)(30 * radius * radius), sizeof *coords), *next = coords;
    for (int x = -radius; x <= radius; x++)
        for (int y = -radius; y <= radius; y++)
            for (int z = -radius; z <= radius; z++)
                if (lround(sqrt(x * x + y * y + z * z)) == radius)
                    *next++ = x, *next++ = y, *next++ = z;
    *voxels = (next - coords) / 3;
    return coords;
}

static float *waves(int64_t count) {
    float *values = allocate((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = (float)sin((double)(i % 9973 * i));
    return values;
}

/* `host` has the inputs, by the enum above. Returns the output. */
static float *convolve(const char *device, int64_t voxels, void *const host[TENSORS]) {
    kiln_context *kiln = NULL;
    must(kiln_context_create(&(kiln_options){.size = sizeof(kiln_options), .device = device},
                             &kiln));

    /* The first two are the arguments of conv.neighbors, and the last four those of conv.forward.
     */
    kiln_arg args[TENSORS] = {
        {"coords", {.dtype = KILN_I32, .rank = 2, .shape = {voxels, 3}}},
        {.name = "neighbor"},
        {"input", {.dtype = KILN_F32, .rank = 2, .shape = {voxels, CHANNELS}}},
        {"weight", {.dtype = KILN_F32, .rank = 3, .shape = {CHANNELS, TAPS, CHANNELS}}},
        {.name = "output"},
    };
    must(kiln_infer(kiln, "conv.neighbors", &args[COORDS], 2));
    must(kiln_infer(kiln, "conv.forward", &args[NEIGHBOR], 4));
    for (int i = 0; i < TENSORS; i++) {
        size_t bytes = kiln_tensor_bytes(&args[i].tensor);
        must(kiln_malloc(kiln, bytes, &args[i].tensor.data));
        if (host[i]) must(kiln_copy(kiln, args[i].tensor.data, host[i], bytes, NULL));
    }

    /* kiln_run does everything in one call. */
    must(kiln_run(kiln, "conv.neighbors", &args[COORDS], 2, NULL));

    /* A plan is made once, and then launches with next to no work on the host. */
    kiln_plan *plan = NULL;
    void *workspace = NULL;
    size_t bytes = 0;
    must(kiln_plan_create(kiln, "conv.forward tf32=true", &args[NEIGHBOR], 4, NULL, &plan));
    must(kiln_plan_workspace(plan, &args[NEIGHBOR], 4, &bytes));
    must(kiln_malloc(kiln, bytes, &workspace));
    must(kiln_launch(plan, &args[NEIGHBOR], 4, workspace, bytes, NULL));

    float *output = allocate((size_t)voxels * CHANNELS, sizeof *output);
    kiln_stats stats = {.size = sizeof stats};
    must(kiln_copy(kiln, output, args[OUTPUT].tensor.data, kiln_tensor_bytes(&args[OUTPUT].tensor),
                   NULL));
    must(kiln_context_stats(kiln, &stats));
    printf("%s: %s %s (%d compiled, %d timed)\n", device, kiln_origin_name(kiln_plan_origin(plan)),
           kiln_plan_config(plan), (int)stats.compiled, (int)stats.timed);

    kiln_plan_destroy(plan);
    must(kiln_free(kiln, workspace));
    for (int i = 0; i < TENSORS; i++) must(kiln_free(kiln, args[i].tensor.data));
    kiln_context_destroy(kiln);
    return output;
}

int main(int argc, char **argv) {
    long radius = argc > 2 ? strtol(argv[2], NULL, 10) : 90;
    if (radius < 1 || radius > 1000) {
        fprintf(stderr, "usage: %s [DEVICE [RADIUS]], with a radius from 1 to 1000\n", argv[0]);
        return 2;
    }
    int64_t voxels = 0;
    void *host[TENSORS] = {[COORDS] = hollow_ball((int)radius, &voxels)};
    host[INPUT] = waves(voxels * CHANNELS);
    host[WEIGHT] = waves((int64_t)CHANNELS * TAPS * CHANNELS);

    float *got = convolve(argc > 1 ? argv[1] : "cuda", voxels, host);
    float *exact = convolve("cpu", voxels, host);
    double error = 0, norm = 0;
    for (int64_t i = 0; i < voxels * CHANNELS; i++) {
        error += pow(got[i] - exact[i], 2);
        norm += pow(exact[i], 2);
    }
    int right = sqrt(error / norm) < 1e-3;
    printf("%ld voxels, relative error %.1e: %s\n", (long)voxels, sqrt(error / norm),
           right ? "correct" : "WRONG");

    free(exact);
    free(got);
    for (int i = 0; i < TENSORS; i++) free(host[i]);
    return !right;
}
