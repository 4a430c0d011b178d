// Stacks that take turns on one host thread. The simulator has one for each CUDA thread.
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#if defined(__SANITIZE_ADDRESS__)
#define KILN_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define KILN_ASAN 1
#endif
#endif

#ifdef KILN_ASAN
extern "C" void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom, size_t size);
extern "C" void __sanitizer_finish_switch_fiber(void *fake_stack, const void **bottom,
                                                size_t *size);
extern "C" void __asan_poison_memory_region(const volatile void *start, size_t size);
extern "C" void __asan_unpoison_memory_region(const volatile void *start, size_t size);
#endif

// swapcontext makes a system call at each switch, which would be most of the simulator's time.
#if defined(__x86_64__) && !defined(KILN_PORTABLE_FIBERS)
#define KILN_FAST_FIBERS 1
extern "C" __attribute__((visibility("hidden"))) void kiln_switch_stack(void **save, void *resume);
asm(R"(
    .pushsection .text
    .hidden kiln_switch_stack
    .globl kiln_switch_stack
kiln_switch_stack:
    .irp register, rbp, rbx, r12, r13, r14, r15
    pushq %\register
    .endr
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    popq %\register
    .endr
    ret
    .popsection
)");
#else
#include <ucontext.h>
#endif

namespace sim {

// Zeroed, a Fiber stands for the host thread's own stack.
class Fiber {
  public:
    static constexpr size_t stack_size = 256 << 10, guard_size = 64 << 10;

    bool allocate() {
        void *memory = mmap(nullptr, guard_size + stack_size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) return false;
        mprotect(memory, guard_size, PROT_NONE);
        stack = (char *)memory + guard_size;
        size = stack_size;
        return true;
    }

    void release() {
        if (!stack) return;
        forget_frames();
        munmap((char *)stack - guard_size, guard_size + stack_size);
    }

    // The next switch to this fiber calls `entry`, which starts with begin() and never returns.
    void prepare(void (*entry)()) {
        forget_frames();
#ifdef KILN_FAST_FIBERS
        void **top = (void **)((char *)stack + size);
        top[-1] = nullptr;
        top[-2] = (void *)entry;
        saved = top - 8;
#else
        getcontext(&saved);
        saved.uc_stack.ss_sp = (void *)stack;
        saved.uc_stack.ss_size = size;
        makecontext(&saved, entry, 0);
#endif
    }

    // Tells AddressSanitizer that a fiber has started, and learns the bounds of the one it left.
    static void begin([[maybe_unused]] Fiber &left) {
#ifdef KILN_ASAN
        __sanitizer_finish_switch_fiber(nullptr, &left.stack, &left.size);
#endif
    }

    // Suspends this fiber, which is the running one: for good if `last`.
    void switch_to(Fiber &next, [[maybe_unused]] bool last = false) {
#ifdef KILN_ASAN
        void *fake_stack = nullptr;
        __sanitizer_start_switch_fiber(last ? nullptr : &fake_stack, next.stack, next.size);
#endif
#ifdef KILN_FAST_FIBERS
        kiln_switch_stack(&saved, next.saved);
#else
        swapcontext(&saved, &next.saved);
#endif
#ifdef KILN_ASAN
        __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
    }

  private:
    void forget_frames() {
#ifdef KILN_ASAN
        __asan_unpoison_memory_region(stack, size);
#endif
    }

    const void *stack;
    size_t size;
#ifdef KILN_FAST_FIBERS
    void *saved;
#else
    ucontext_t saved;
#endif
};

} // namespace sim
