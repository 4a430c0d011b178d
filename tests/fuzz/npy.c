#include "tests/fuzz/fuzz.h"

static void fuzz(char *bytes, size_t size, struct arena *arena) {
    kiln_tensor tensor = {0};
    if (cli_is_npy(bytes, size) && taken(cli_read_npy(bytes, size, arena, &tensor)))
        touch(&tensor, arena);
}
