/* Any thread may exit while the background mode compiles. The driver is the mock, but NVRTC is
 * real, since its own destructors are the danger. */
#include "tests/mock/support.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static void *exit_after(void *argument) {
    double seconds = *(double *)argument;
    kiln_context *kiln = open_context((kiln_options){.database = "", .mode = KILN_MODE_BACKGROUND});
    kiln_arg args[] = {{"a", upload(kiln, SHAPE(KILN_F32, 512, 512), NULL)},
                       {"b", upload(kiln, SHAPE(KILN_F32, 512, 512), NULL)},
                       {"output", upload(kiln, SHAPE(KILN_F32, 512, 512), NULL)}};
    kiln_tune_options options = {sizeof options, .seconds = seconds};
    exit(kiln_run(kiln, "gemm", args, 3, NULL) || kiln_wait(kiln, &options, NULL, NULL));
}

static void it_waits_for_the_compiler(void **state) {
    for (int moment = 1; moment <= 8; moment++) {
        int code = -1;
        pid_t child = fork();
        double seconds = 0.03 * moment;
        pthread_t thread = 0;
        if (!child && moment % 2) exit_after(&seconds);
        if (!child && pthread_create(&thread, NULL, exit_after, &seconds) == 0)
            pthread_join(thread, NULL);
        if (!child) _exit(1);
        assert_int_equal(waitpid(child, &code, 0), child);
        assert_int_equal(code, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(it_waits_for_the_compiler)};
    use_mock();
    setenv("KILN_NVRTC", REAL_NVRTC, 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
