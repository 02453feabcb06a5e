// Runs a grid on the host: one block at a time, with a fibre for each thread of a block that has barriers.
//
// Between two barriers each thread runs alone to the next, and the order of threads and of blocks keeps reversing.
// So code that lacks a barrier, or whose blocks race, gives wrong or changing results.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

struct Position { unsigned x, y, z; };
extern "C" { Position emulated_block, emulated_thread; }

namespace {

constexpr int MAX_THREADS = 1024, WARP = 32, FINISHED = 0;
constexpr size_t STACK_BYTES = 1 << 20;

struct Fibre {
    jmp_buf place;  // swapcontext would make a system call at every switch
    char* stack;
    bool started;
    int stopped_at;  // the line of a barrier, minus that of a shuffle, or FINISHED
    unsigned shuffles;
    unsigned long offered[2];  // to the last two shuffles, since a partner may have gone on to the next
};

Fibre fibres[MAX_THREADS];
Fibre* running;
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
const char* fault;
unsigned launches, block_threads;
unsigned block_number, phase;  // a phase is the stretch between two barriers of a block
const char* main_stack;  // above the frames of threads that run with no fibre

void stop_at(int line) {
    running->stopped_at = line;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void run_kernels() {
    for (;;) {
        running->shuffles = 0;
        kernel(arguments);
        stop_at(FINISHED);
    }
}

// Runs a thread to its next barrier or to its end, and says which.
__attribute__((noinline)) int advance(unsigned thread) {
    emulated_thread = {thread, 0, 0};
    running = &fibres[thread];
    if (!_setjmp(scheduler)) {
        if (running->started) _longjmp(running->place, 1);
        static ucontext_t start;
        if (!running->stack) running->stack = static_cast<char*>(malloc(STACK_BYTES));
        running->started = true;
        getcontext(&start);
        start.uc_stack = {running->stack, 0, STACK_BYTES};
        makecontext(&start, run_kernels, 0);
        setcontext(&start);
    }
    int line = running->stopped_at;
    running = nullptr;
    return line;
}

void run_block(unsigned threads, bool backwards) {
    auto nth = [=](unsigned n) { return backwards ? threads - 1 - n : n; };
    int line = advance(nth(0));
    if (line == FINISHED) {  // then no other thread may meet a barrier, so none needs a fibre
        for (unsigned n = 1; n < threads; n++) {
            emulated_thread = {nth(n), 0, 0};
            kernel(arguments);
        }
        return;
    }
    // A shuffle orders no access to memory, so it begins no phase.
    for (;; phase += line > 0, line = advance(nth(0))) {
        for (unsigned n = 1; n < threads; n++)
            if (advance(nth(n)) != line) fault = "the threads of a block did not all reach one barrier";
        if (fault || line == FINISHED) return;
    }
}

}  // namespace

extern "C" void emulated_barrier(int line) {
    if (running) stop_at(line);
    else fault = "the threads of a block did not all reach one barrier";
}

// Real GPUs need only the warp to arrive together. Our kernels bring the whole block, as to a barrier.
extern "C" unsigned long emulated_shuffle(unsigned long bits, unsigned distance, int line) {
    unsigned partner = emulated_thread.x ^ distance;
    if (!running || distance >= WARP || partner >= block_threads) {
        fault = "a shuffle names a thread that does not take part";
        return bits;
    }
    unsigned slot = running->shuffles++ % 2;
    running->offered[slot] = bits;
    stop_at(-line);
    return fibres[partner].offered[slot];
}

// Gives null, or what went wrong.
extern "C" const char* run_grid(void (*entry)(void**), void** given, unsigned width, unsigned height, unsigned threads) {
    kernel = entry, arguments = given, block_threads = threads, fault = nullptr;
    main_stack = static_cast<const char*>(__builtin_frame_address(0));
    unsigned blocks = width * height, backwards = launches++ % 2;
    for (unsigned n = 0; n < blocks && !fault; n++) {
        unsigned block = backwards ? blocks - 1 - n : n;
        block_number = block, phase = 0;
        emulated_block = {block % width, block / width, 0};
        run_block(threads, (block + backwards) % 2);
    }
    if (fault)
        for (Fibre& fibre : fibres) fibre.started = false;
    return fault;
}

// Kernels are built with -fsanitize, which calls these where C++, and so CUDA, leaves the result undefined.
#define UNDEFINED(check, message) extern "C" void __ubsan_handle_##check() { fault = message; }
UNDEFINED(out_of_bounds, "an index into shared memory is out of bounds")
UNDEFINED(type_mismatch_v1, "a load is misaligned")
UNDEFINED(shift_out_of_bounds, "a shift is undefined")
UNDEFINED(float_cast_overflow, "a float does not fit the integer that it is cast to")
UNDEFINED(add_overflow, "a signed integer overflowed")
UNDEFINED(sub_overflow, "a signed integer overflowed")
UNDEFINED(mul_overflow, "a signed integer overflowed")
UNDEFINED(negate_overflow, "a signed integer overflowed")
UNDEFINED(divrem_overflow, "an integer division is undefined")
