// What NVRTC declares without being asked, for the host's compiler. It goes in front of the generated source.
struct Position { unsigned x, y, z; };
extern "C" {
extern Position emulated_block, emulated_thread;
void emulated_barrier(int line);
unsigned long emulated_shuffle(unsigned long bits, unsigned distance, int line);
}
#define blockIdx emulated_block
#define threadIdx emulated_thread
#define __syncthreads() emulated_barrier(__LINE__)

#define __shfl_xor_sync(mask, value, distance) shuffled<mask>(value, distance, __LINE__)
template <unsigned mask, class T> static T shuffled(T value, unsigned distance, int line) {
    static_assert(mask == ~0u);
    union { unsigned long bits; T value; } held{};
    held.value = value;
    held.bits = emulated_shuffle(held.bits, distance, line);
    return held.value;
}

// Blocks run one at a time, so one static array serves them all. The section lets a launch fill every one with NaN.
#define __shared__ static __attribute__((section("shared_memory")))
extern "C" char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));
extern "C" __attribute__((no_sanitize("thread"))) void spoil_shared_memory(char** bounds) {
    bounds[0] = __start_shared_memory, bounds[1] = __stop_shared_memory;
    __builtin_memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
}

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define __int_as_float(x) __builtin_bit_cast(float, int(x))
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)

// Including <cmath> would take longer than compiling most programs.
#define ONE(name) double name(double); float name##f(float);
#define TWO(name) double name(double, double); float name##f(float, float);
extern "C" {
ONE(fabs) ONE(floor) ONE(rint) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(tanh) ONE(erf) ONE(sin) ONE(cos)
TWO(fmod) TWO(pow) TWO(atan2) TWO(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
}
