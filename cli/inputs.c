#include "cli/inputs.h"

#include "base/tensor.h"
#include "cli/formats.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

const char *cli_input_path(const char *input) {
    size_t name = strcspn(input, "=/");
    return input[name] == '=' && access(input, F_OK) != 0 ? input + name + 1 : input;
}

kiln_arg *cli_find_arg(struct inputs *in, const char *name) {
    for (size_t i = 0; i < in->count; i++)
        if (strcmp(in->args[i].name, name) == 0) return &in->args[i];
    return NULL;
}

static kiln_status add_arg(struct inputs *in, kiln_arg arg) {
    if (in->count == KILN_COUNT(in->args))
        return KILN_BAD_INPUT("there are more than %zu tensors, which no op takes", in->count);
    in->args[in->count++] = arg;
    return KILN_OK;
}

static kiln_status parse_file(struct inputs *in, const char *name, char *bytes, size_t size) {
    struct arena *arena = &in->call->arena;
    if (size >= 4 && memcmp(bytes, "PK\3\4", 4) == 0)
        return KILN_BAD_INPUT(
            "it is a zip archive, such as a .npz or a .pt; save each array as .npy");
    if (cli_is_npy(bytes, size)) {
        if (!name)
            return KILN_BAD_INPUT("a .npy file does not name its tensor; use --in NAME=FILE");
        kiln_arg arg = {.name = name};
        KILN_TRY(cli_read_npy(bytes, size, arena, &arg.tensor));
        return add_arg(in, arg);
    }
    struct tensors tensors;
    KILN_TRY(cli_read_safetensors(bytes, size, name, arena, &tensors));
    for (size_t i = 0; i < tensors.count; i++) KILN_TRY(add_arg(in, tensors.items[i]));
    return tensors.count ? KILN_OK : KILN_BAD_INPUT("it has no tensor %s", name ? name : "at all");
}

static kiln_status read_input(struct inputs *in, const char *input) {
    const char *name = NULL, *path = cli_input_path(input);
    size_t size = 0;
    if (path != input) {
        name = kiln_arena_copy(&in->call->arena, input, (size_t)(path - 1 - input));
        if (!name) return KILN_NO_MEMORY();
    }
    char *bytes = kiln_arena_read(&in->call->arena, path, &size);
    if (!bytes)
        return KILN_FAIL(errno == ENOMEM ? KILN_ERROR_MEMORY : KILN_ERROR_INPUT,
                         "cannot read %s: %s", path,
                         errno == ESPIPE ? "it is not a regular file" : strerror(errno));
    kiln_status status = parse_file(in, name, bytes, size);
    return status ? KILN_FAIL(status, "%s: %s", path, kiln_last_error()) : KILN_OK;
}

static bool is_wanted(const struct inputs *in, const char *name) {
    for (const char **wanted = in->call->wanted; *wanted; wanted++)
        if (strcmp(*wanted, name) == 0) return true;
    return false;
}

/* NumPy makes int64 unless told otherwise, so integers are converted wherever they fit. */
static kiln_status convert(struct inputs *in, kiln_arg *arg, kiln_dtype dtype) {
    kiln_tensor *tensor = &arg->tensor;
    size_t from = kiln_dtype_size(tensor->dtype), to = kiln_dtype_size(dtype);
    size_t count = kiln_tensor_bytes(tensor) / from;
    char *converted = kiln_arena_alloc(&in->call->arena, count, to);
    if (!converted) return KILN_NO_MEMORY();
    for (size_t i = 0; i < count; i++) {
        int64_t value = 0, back = 0;
        bool known = kiln_read_integer((char *)tensor->data + i * from, tensor->dtype, &value);
        memcpy(converted + i * to, &value, to);
        if (known && kiln_read_integer(converted + i * to, dtype, &back) && back == value) continue;
        int64_t index[KILN_MAX_RANK];
        kiln_unravel(i, tensor->shape, tensor->rank, index);
        bool minus = known && value < 0;
        return KILN_BAD_INPUT("%s%s = %s%" PRIu64 " does not fit in %s", arg->name,
                              kiln_shape_text(index, tensor->rank).text, minus ? "-" : "",
                              minus ? -(uint64_t)value : (uint64_t)value, kiln_dtype_name(dtype));
    }
    tensor->data = converted;
    tensor->dtype = dtype;
    return KILN_OK;
}

static void add_operand(void *user, const kiln_operand *operand) {
    struct inputs *in = user;
    in->operands[in->operand_count] = (kiln_operand){
        kiln_arena_text(&in->call->arena, operand->name), operand->role, operand->tensor, {NULL}};
    in->operand_count++;
}

/* Where a file's bytes happen to lie means nothing. */
static void list_shapes(const struct inputs *in, kiln_arg shapes[MAX_TENSORS]) {
    for (size_t i = 0; i < in->count; i++) {
        shapes[i] = in->args[i];
        shapes[i].tensor.data = NULL;
    }
}

static kiln_status check_roles(struct inputs *in) {
    for (const kiln_operand *operand = in->operands; operand < in->operands + in->operand_count;
         operand++) {
        if (!operand->name) return KILN_NO_MEMORY();
        const kiln_arg *arg = cli_find_arg(in, operand->name);
        if (!arg || arg >= in->args + in->from_files) continue;
        if (operand->role == KILN_ROLE_IN && is_wanted(in, operand->name))
            return KILN_BAD_INPUT("--want takes outputs, and %s is an input", operand->name);
        if (operand->role == KILN_ROLE_OUT)
            return KILN_BAD_INPUT("%s is an output, so it cannot be read from a file",
                                  operand->name);
    }
    return KILN_OK;
}

kiln_status cli_inputs_read(struct invocation *call, struct inputs *in) {
    kiln_arg shapes[MAX_TENSORS];
    kiln_dtype dtypes[MAX_TENSORS];
    *in = (struct inputs){.call = call};
    for (const char **input = call->inputs; *input; input++) KILN_TRY(read_input(in, *input));
    in->from_files = in->count;
    for (const char **name = call->wanted; *name; name++)
        if (!cli_find_arg(in, *name)) KILN_TRY(add_arg(in, (kiln_arg){.name = *name}));

    list_shapes(in, shapes);
    KILN_TRY(kiln_dtypes(call->context, call->problem, shapes, in->count, dtypes));
    for (size_t i = 0; i < in->from_files; i++)
        if (in->args[i].tensor.dtype != dtypes[i]) KILN_TRY(convert(in, &in->args[i], dtypes[i]));
    list_shapes(in, shapes);
    KILN_TRY(kiln_describe(call->context, call->problem, shapes, in->count, add_operand, in));
    return check_roles(in);
}

kiln_status cli_inputs_upload(struct inputs *in) {
    for (size_t i = 0; i < in->count; i++) {
        kiln_tensor *tensor = &in->args[i].tensor;
        size_t bytes = kiln_tensor_bytes(tensor);
        KILN_TRY(kiln_malloc(in->call->context, bytes, &in->memory[i]));
        if (i < in->from_files)
            KILN_TRY(kiln_copy(in->call->context, in->memory[i], tensor->data, bytes, NULL));
        tensor->data = in->memory[i];
    }
    return KILN_OK;
}

/* The message of an earlier failure must outlast this, in which a spoiled device fails again. */
void cli_inputs_free(struct inputs *in) {
    char message[KILN_MESSAGE_SIZE];
    snprintf(message, sizeof message, "%s", kiln_last_error());
    for (size_t i = 0; i < in->count; i++) kiln_free(in->call->context, in->memory[i]);
    kiln_free(in->call->context, in->workspace);
    kiln_set_error("%s", message);
}

kiln_status cli_check_budget(const struct invocation *call) {
    const kiln_options *options = kiln_context_options(call->context);
    bool searches = options->mode == KILN_MODE_TUNE || options->mode == KILN_MODE_BACKGROUND;
    const char *why = strcasecmp(options->device, "cpu") == 0 ? "on the cpu device"
                      : call->forced                          ? "under --config"
                      : !searches                             ? "without --mode tune"
                                                              : NULL;
    if (call->budget == 0 || !why) return KILN_OK;
    return KILN_BAD_INPUT("--budget has no effect, as there is no search %s", why);
}
