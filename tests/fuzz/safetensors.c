#include "tests/fuzz/fuzz.h"

static void fuzz(char *bytes, size_t size, struct arena *arena) {
    struct tensors tensors;
    if (!taken(cli_read_safetensors(bytes, size, size % 2 ? "x" : NULL, arena, &tensors))) return;
    for (size_t i = 0; i < tensors.count; i++) touch(&tensors.items[i].tensor, arena);
}
