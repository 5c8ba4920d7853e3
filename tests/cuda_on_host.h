// The subset of CUDA that the generated kernels use, emulated on a CPU. A block's threads are coroutines that
// yield only at barriers, so a missing barrier gives a wrong result.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
using std::min;

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, contexts[512];
static char stacks[512][1 << 15];
static int thread_count, running_count;
static double exchange_slots[512];
static struct Barrier { int arrival_count, generation; } block_barrier, warp_barriers[16];

static void wait_at_barrier(Barrier& barrier, int count) {
  const int generation = barrier.generation;
  if (++barrier.arrival_count == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&contexts[threadIdx.x], &scheduler);
}
static void __syncthreads() { wait_at_barrier(block_barrier, thread_count); }
static void __syncwarp() { wait_at_barrier(warp_barriers[threadIdx.x / 32], 32); }

template <typename Read>
static double exchange_values(double value, void (*wait)(), Read read) {
  exchange_slots[threadIdx.x] = value;
  wait();
  const double result = read();
  wait();
  return result;
}
static double __shfl_xor_sync(unsigned, double x, int lane_mask) {
  return exchange_values(x, __syncwarp, [=] { return exchange_slots[threadIdx.x ^ lane_mask]; });
}
static bool __any_sync(unsigned, bool x) {
  const double* warp = exchange_slots + threadIdx.x / 32 * 32;
  return exchange_values(x, __syncwarp, [=] { return *std::max_element(warp, warp + 32); });
}
static bool __syncthreads_or(bool x) {
  return exchange_values(x, __syncthreads, [] { return *std::max_element(exchange_slots, exchange_slots + thread_count); });
}
static void atomicAdd(double* total, double x) { *total += x; }

using Word = long long;
static void (*kernel)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
static const Word* w;
static bool is_finished[512];

static void run_thread() {
  kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9]);
  is_finished[threadIdx.x] = true, running_count--;
}

extern "C" void launch_kernel(decltype(kernel) function, unsigned block_count, unsigned member_count, int block_size,
                              const Word* words) {
  kernel = function, w = words, thread_count = block_size, gridDim = {block_count, member_count};
  for (blockIdx.y = 0; blockIdx.y < member_count; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < block_count; blockIdx.x++) {
      for (int t = 0; t < thread_count; t++) {
        getcontext(&contexts[t]);
        contexts[t].uc_stack = {stacks[t], 0, sizeof stacks[t]}, contexts[t].uc_link = &scheduler;
        is_finished[t] = false;
        makecontext(&contexts[t], run_thread, 0);
      }
      for (running_count = thread_count, threadIdx.x = 0; running_count; threadIdx.x = (threadIdx.x + 1) % thread_count)
        if (!is_finished[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
    }
}
