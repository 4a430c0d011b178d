/* Trains a small sparse U-Net block, with no activations, to give back zeros.
 *
 *     x ------------------------------> joined -> blend -> y        the fine voxels
 *      `-> down -> coarse -> up ------'                             the coarse ones, at stride 2
 *
 * The host never learns how many coarse voxels there are: their tensors are padded to the fine
 * size.
 *
 * usage: sparse_unet [DEVICE [RADIUS]] */
#include <kiln/kiln.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHANNELS = 16, STEPS = 4, MOST_TENSORS = 64 };
enum { DOWN, COARSE, UP, BLEND, LAYERS };

static kiln_context *kiln;
static void *allocations[MOST_TENSORS];
static int allocation_count;

static void must(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "%s\n", kiln_last_error());
    exit(1);
}

#define ARGS(...) (kiln_arg[]){__VA_ARGS__}, sizeof((kiln_arg[]){__VA_ARGS__}) / sizeof(kiln_arg)
#define RUN(problem, ...) must(kiln_run(kiln, problem, ARGS(__VA_ARGS__), NULL))

/* ---- Tensors --------------------------------------------------------------------------------- */

static kiln_tensor allocate(kiln_tensor tensor) {
    must(kiln_malloc(kiln, kiln_tensor_bytes(&tensor), &tensor.data));
    allocations[allocation_count++] = tensor.data;
    return tensor;
}

static kiln_tensor matrix(kiln_dtype dtype, int64_t rows, int64_t columns) {
    return allocate((kiln_tensor){.dtype = dtype, .rank = 2, .shape = {rows, columns}});
}

/* A view. Writing through it is how the block concatenates. */
static kiln_tensor half_of(kiln_tensor whole, int which) {
    int64_t columns = whole.shape[1] / 2;
    return (kiln_tensor){(float *)whole.data + which * columns,
                         KILN_F32,
                         2,
                         {whole.shape[0], columns},
                         {2 * columns, 1}};
}

static size_t length(const kiln_tensor *tensor) {
    return kiln_tensor_bytes(tensor) / sizeof(float);
}

static void *host_memory(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    if (!memory) exit(1);
    return memory;
}

static float *download(const kiln_tensor *tensor) {
    float *values = host_memory(kiln_tensor_bytes(tensor));
    must(kiln_copy(kiln, values, tensor->data, kiln_tensor_bytes(tensor), NULL));
    return values;
}

static void upload(const kiln_tensor *tensor, void *values) {
    must(kiln_copy(kiln, tensor->data, values, kiln_tensor_bytes(tensor), NULL));
    free(values);
}

static kiln_tensor with_noise(kiln_tensor tensor, double size) {
    float *values = host_memory(kiln_tensor_bytes(&tensor));
    for (size_t i = 0; i < length(&tensor); i++)
        values[i] = (float)(size * sin((double)(i % 9973 * i)));
    upload(&tensor, values);
    return tensor;
}

static double dot(const kiln_tensor *a, const kiln_tensor *b) {
    float *x = download(a), *y = download(b);
    double sum = 0;
    for (size_t i = 0; i < length(a); i++) sum += (double)x[i] * y[i];
    free(x);
    free(y);
    return sum;
}

/* ---- Maps, made once for each frame ---------------------------------------------------------- */

struct map {
    kiln_tensor rows, schedule;
};

static struct map scheduled(kiln_tensor rows) {
    kiln_arg args[] = {{"neighbor", rows}, {.name = "schedule"}};
    must(kiln_infer(kiln, "conv.schedule", args, 2));
    args[1].tensor = allocate(args[1].tensor);
    must(kiln_run(kiln, "conv.schedule", args, 2, NULL));
    return (struct map){rows, args[1].tensor};
}

static struct map submanifold(kiln_tensor coords) {
    kiln_tensor neighbor = matrix(KILN_I32, coords.shape[0], 27);
    RUN("conv.neighbors", {"coords", coords}, {"neighbor", neighbor});
    return scheduled(neighbor);
}

static kiln_tensor hollow_ball(int radius) {
    int32_t *coords = host_memory(3 * (size_t)(30 * radius * radius) * sizeof *coords),
            *next = coords;
    for (int x = -radius; x <= radius; x++)
        for (int y = -radius; y <= radius; y++)
            for (int z = -radius; z <= radius; z++)
                if (lround(sqrt(x * x + y * y + z * z)) == radius)
                    *next++ = x, *next++ = y, *next++ = z;
    kiln_tensor tensor = matrix(KILN_I32, (next - coords) / 3, 3);
    upload(&tensor, coords);
    return tensor;
}

/* ---- Layers ---------------------------------------------------------------------------------- */

struct value {
    kiln_tensor data, grad;
};

struct layer {
    struct map map, transposed; /* a submanifold map needs no transpose */
    struct value input, weight, output;
};

static struct value features(int64_t rows, int channels) {
    return (struct value){matrix(KILN_F32, rows, channels), matrix(KILN_F32, rows, channels)};
}

static struct layer make_layer(struct map map, struct map transposed, struct value input,
                               struct value output) {
    int64_t taps = map.rows.shape[1], in = input.data.shape[1], out = output.data.shape[1];
    kiln_tensor weight = {.dtype = KILN_F32, .rank = 3, .shape = {out, taps, in}};
    return (struct layer){
        map,
        transposed,
        input,
        {with_noise(allocate(weight), 2 / sqrt((double)(taps * in))), allocate(weight)},
        output};
}

static void forward(const struct layer *layer) {
    RUN("conv.forward tf32=true", {"input", layer->input.data}, {"weight", layer->weight.data},
        {"neighbor", layer->map.rows}, {"schedule", layer->map.schedule},
        {"output", layer->output.data});
}

static void backward(const struct layer *layer) {
    const struct map *back = layer->transposed.rows.rank ? &layer->transposed : &layer->map;
    RUN("conv.backward_weight tf32=true", {"grad_output", layer->output.grad},
        {"input", layer->input.data}, {"neighbor", layer->map.rows},
        {"schedule", layer->map.schedule}, {"grad_weight", layer->weight.grad});
    if (!layer->input.grad.rank) return;
    RUN("conv.backward_input tf32=true", {"grad_output", layer->output.grad},
        {"weight", layer->weight.data},
        {back == &layer->map ? "neighbor" : "transposed", back->rows}, {"schedule", back->schedule},
        {"grad_input", layer->input.grad});
}

static void descend(const struct value *weight, double rate) {
    float *values = download(&weight->data), *grads = download(&weight->grad);
    for (size_t i = 0; i < length(&weight->data); i++) values[i] -= (float)(rate * grads[i]);
    upload(&weight->data, values);
    free(grads);
}

static void build_block(kiln_tensor fine, struct layer layers[LAYERS]) {
    int64_t voxels = fine.shape[0];
    kiln_tensor coarse = matrix(KILN_I32, voxels, 4), children = matrix(KILN_I32, voxels, 8),
                parents = matrix(KILN_I32, voxels, 8);
    kiln_tensor count = allocate((kiln_tensor){.dtype = KILN_I32, .rank = 1, .shape = {1}});
    RUN("conv.downsample stride=2", {"coords", fine}, {"out_coords", coarse}, {"count", count});
    RUN("conv.neighbors kernel=2 stride=2", {"coords", fine}, {"out_coords", coarse},
        {"neighbor", children});
    RUN("conv.transpose_map", {"neighbor", children}, {"transposed", parents});
    struct map down = scheduled(children), up = scheduled(parents), none = {0};

    struct value joined = features(voxels, 2 * CHANNELS),
                 y = {.data = matrix(KILN_F32, voxels, CHANNELS)};
    struct value x = {.data = half_of(with_noise(joined.data, 1), 0)};
    struct value raised = {half_of(joined.data, 1), half_of(joined.grad, 1)};
    struct value lowered = features(voxels, 2 * CHANNELS), mixed = features(voxels, 2 * CHANNELS);
    y.grad = y.data; /* the loss is half the sum of the squares of y */
    layers[DOWN] = make_layer(down, up, x, lowered);
    layers[COARSE] = make_layer(submanifold(coarse), none, lowered, mixed);
    layers[UP] = make_layer(up, down, mixed, raised);
    layers[BLEND] = make_layer(submanifold(fine), none, joined, y);
}

int main(int argc, char **argv) {
    long radius = argc > 2 ? strtol(argv[2], NULL, 10) : 90;
    if (radius < 1 || radius > 1000) {
        fprintf(stderr, "usage: %s [DEVICE [RADIUS]], with a radius from 1 to 1000\n", argv[0]);
        return 2;
    }
    must(kiln_context_create(
        &(kiln_options){.size = sizeof(kiln_options), .device = argc > 1 ? argv[1] : "cuda"},
        &kiln));
    struct layer layers[LAYERS];
    kiln_tensor coords = hollow_ball((int)radius);
    build_block(coords, layers);

    int right = 1;
    for (int step = 0; step < STEPS; step++) {
        for (int l = 0; l < LAYERS; l++) forward(&layers[l]);
        for (int l = LAYERS - 1; l >= 0; l--) backward(&layers[l]);
        double loss = dot(&layers[BLEND].output.data, &layers[BLEND].output.data) / 2,
               slopes[LAYERS];
        printf("step %d: loss %.5f\n", step, loss / (double)coords.shape[0]);

        /* A check on the gradients. Scaling the last weights scales y, and scaling any of the other
         * three has one and the same effect. */
        for (int l = 0; l < LAYERS; l++)
            slopes[l] = dot(&layers[l].weight.data, &layers[l].weight.grad);
        right &= fabs(slopes[BLEND] - 2 * loss) < 1e-3 * loss &&
                 fabs(slopes[DOWN] - slopes[UP]) < 1e-3 * loss &&
                 fabs(slopes[COARSE] - slopes[UP]) < 1e-3 * loss;
        for (int l = 0; l < LAYERS; l++) descend(&layers[l].weight, 0.1 / (double)coords.shape[0]);
    }
    printf("%ld voxels, gradients: %s\n", (long)coords.shape[0], right ? "correct" : "WRONG");

    while (allocation_count) must(kiln_free(kiln, allocations[--allocation_count]));
    kiln_context_destroy(kiln);
    return !right;
}
