// Finds data races, and accesses outside the allocations that a launch was given. It goes after grid.cpp.
//
// Kernels are built with -fsanitize=thread, so they call the hooks below at each load and store. Two accesses to an
// address race if one is a store, they are by different threads, and no barrier of their block lies between them.
// That holds whatever order the threads happen to run in, and whatever becomes of the values.
#include <vector>

namespace {

constexpr unsigned NOBODY = 0, SEVERAL = 0xffff;

struct Access {
    unsigned long block : 32, thread : 16, phase : 16;  // blocks count from 1
};
struct History { Access store, load; };
struct Range {
    const char *start, *stop;
    History* histories[9];  // for each size of element, made on demand
};

std::vector<Range> ranges;  // shared memory, and then each allocation

bool holds(const void* start, const void* stop, const char* address, int size) {
    return start <= address && address + size <= stop;
}

bool races(const Access& earlier, const Access& now) {
    if (earlier.block == NOBODY) return false;
    return earlier.block != now.block || (earlier.phase == now.phase && earlier.thread != now.thread);
}

void record(History& history, bool shared, bool stores) {
    Access now{block_number + 1, emulated_thread.x, phase};
    if (shared && history.store.block != now.block && history.load.block != now.block) history = {};
    if (!fault && (races(history.store, now) || (stores && races(history.load, now))))
        fault = shared ? "two threads race in shared memory" : "two threads race in global memory";
    if (stores) {
        history.store = now;
        return;
    }
    if (races(history.load, now)) {
        if (history.load.block == now.block) now.thread = SEVERAL;
        else now.block = ~0u;
    }
    history.load = now;
}

inline void record(const char* address, int size, bool stores) {
    for (Range& range : ranges)
        if (holds(range.start, range.stop, address, size)) {
            History*& histories = range.histories[size];
            size_t elements = (range.stop - range.start) / size;
            if (!histories) histories = static_cast<History*>(calloc(elements, sizeof(History)));
            return record(histories[(address - range.start) / size], &range == &ranges[0], stores);
        }
    bool own = holds(__builtin_frame_address(0), running ? running->stack + STACK_BYTES : main_stack, address, size);
    for (const Position* position : {&emulated_block, &emulated_thread})
        own |= holds(position, position + 1, address, size);
    if (!own && !fault) fault = stores ? "a store is outside an allocation" : "a load is outside an allocation";
}

}  // namespace

// Call before each launch. `bounds` has the start and the end of shared memory, and then of each allocation.
extern "C" void watch(const char** bounds, unsigned count) {
    for (Range& range : ranges)
        for (History* histories : range.histories) free(histories);
    ranges.clear();
    for (unsigned n = 0; n < count; n += 2) ranges.push_back({bounds[n], bounds[n + 1], {}});
}

#define HOOKS(size)                                                                        \
    extern "C" void __tsan_read##size(const char* address) { record(address, size, false); } \
    extern "C" void __tsan_write##size(const char* address) { record(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8)

// Generated code loads a vector whole, and copies it to its own stack.
static void record_vector(const char* address, size_t bytes, bool stores) {
    for (int size : {4, 8})
        for (size_t start = 0; start + size <= bytes; start += size) record(address + start, size, stores);
}
extern "C" void __tsan_read16(const char* address) { record_vector(address, 16, false); }
extern "C" void __tsan_write16(const char* address) { record_vector(address, 16, true); }
extern "C" void __tsan_read_range(const char* address, size_t bytes) { record_vector(address, bytes, false); }
extern "C" void __tsan_write_range(const char* address, size_t bytes) { record_vector(address, bytes, true); }
extern "C" void __tsan_init() {}
extern "C" void __tsan_func_entry() {}
extern "C" void __tsan_func_exit() {}
