// Shared by all generated kernels. `real` and THREAD_COUNT are defined before this file.
// Matrices are aligned to 64 bytes, and so are their rows unless they have one column.

constexpr int WARP_COUNT = THREAD_COUNT / 32;
struct alignas(16) Vector4 { real at[4]; };
// 4 x 4 accumulators per thread, plus one vector of padding per k slice against bank conflicts.
__shared__ Vector4 partial_sums[4 * THREAD_COUNT + 64];

// fragment[i][k] = source[i * OUTER_STRIDE + k * K_STRIDE], with vector loads where the strides allow.
template <int OUTER_STRIDE, int K_STRIDE>
__device__ __forceinline__ void load_fragment(real (&fragment)[4][4], const real* source) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (K_STRIDE == 1 && OUTER_STRIDE % 4 == 0) {
      const Vector4 vector = *(const Vector4*)(source + i * OUTER_STRIDE);
#pragma unroll
      for (int k = 0; k < 4; k++) fragment[i][k] = vector.at[k];
    } else if constexpr (OUTER_STRIDE == 1 && K_STRIDE % 4 == 0) {
      const Vector4 vector = *(const Vector4*)(source + i * K_STRIDE);
#pragma unroll
      for (int k = 0; k < 4; k++) fragment[k][i] = vector.at[k];
    } else {
#pragma unroll
      for (int k = 0; k < 4; k++) fragment[i][k] = source[i * OUTER_STRIDE + k * K_STRIDE];
    }
  }
}

// A 4 x WIDTH tile of a split-k matmul. Each thread accumulates 4 x 4 results of one k slice.
// It reads up to three rows or columns past a matrix; the results that depend on them are unused.
template <int WIDTH, int SLICE_COUNT>
struct Tile {
  static constexpr int COLUMN_GROUPS = WIDTH / 4, SLICE_STRIDE = WIDTH + 1;

  // Not inlined, so that layers of one shape share the code: a deep network compiles several times as fast.
  template <int A_ROW_STRIDE, int A_K_STRIDE, int B_COLUMN_STRIDE, int B_K_STRIDE>
  static __device__ __noinline__ void multiply(const real* a, const real* b, int column_count, int k_size) {
    // Adjacent threads read adjacent addresses of b, so that the loads coalesce.
    constexpr bool IS_K_CONTIGUOUS = B_K_STRIDE == 1;
    const int t = threadIdx.x;
    const int slice = IS_K_CONTIGUOUS ? t % SLICE_COUNT : t / COLUMN_GROUPS;
    const int column = 4 * (IS_K_CONTIGUOUS ? t / SLICE_COUNT : t % COLUMN_GROUPS);
    if (t < COLUMN_GROUPS * SLICE_COUNT && column < column_count) {
      Vector4 sums[4] = {};
      b += column * B_COLUMN_STRIDE;
#pragma unroll 2
      for (int k = 4 * slice; k + 4 <= k_size; k += 4 * SLICE_COUNT) {
        real left[4][4], right[4][4];
        load_fragment<A_ROW_STRIDE, A_K_STRIDE>(left, a + k * A_K_STRIDE);
        load_fragment<B_COLUMN_STRIDE, B_K_STRIDE>(right, b + k * B_K_STRIDE);
#pragma unroll
        for (int e = 0; e < 64; e++) sums[e / 4 % 4].at[e % 4] += left[e / 4 % 4][e / 16] * right[e % 4][e / 16];
      }
#pragma unroll 1
      for (int k = k_size / 4 * 4 + SLICE_COUNT - 1 - slice; k < k_size; k += SLICE_COUNT) {
#pragma unroll
        for (int e = 0; e < 16; e++)
          sums[e / 4].at[e % 4] += a[e / 4 * A_ROW_STRIDE + k * A_K_STRIDE] * b[e % 4 * B_COLUMN_STRIDE + k * B_K_STRIDE];
      }
#pragma unroll
      for (int i = 0; i < 4; i++) partial_sums[slice * SLICE_STRIDE + i * COLUMN_GROUPS + column / 4] = sums[i];
    }
    __syncthreads();
  }

  static __device__ __forceinline__ real get_value(int row, int column) {
    const real* partial_sum = (const real*)partial_sums + row * WIDTH + column;
    real sum = 0;
#pragma unroll 16
    for (int slice = 0; slice < SLICE_COUNT; slice++) sum += partial_sum[4 * slice * SLICE_STRIDE];
    return sum;
  }
};

// Unlike fmax and fmin, these propagate a NaN in `a`, so that divergence is detected.
__device__ __forceinline__ real maximum(real a, real b) { return a < b ? b : a; }
__device__ __forceinline__ real minimum(real a, real b) { return b < a ? b : a; }

template <typename T>
__device__ __forceinline__ T warp_sum(T x) {
  for (int lane_mask = 16; lane_mask; lane_mask /= 2) x += __shfl_xor_sync(~0u, x, lane_mask);
  return x;
}

__device__ __forceinline__ real warp_max(real x) {
  for (int lane_mask = 16; lane_mask; lane_mask /= 2) x = maximum(x, __shfl_xor_sync(~0u, x, lane_mask));
  return x;
}

__device__ __forceinline__ int clamp_index(real code, int size) { return code > 0 ? int(minimum(code, size - 1)) : 0; }

// Add to four rows of an embedding table the gradient of each lookup. One warp sums one element, deterministically.
template <int ROW_COUNT, int WIDTH, int CODES_PER_ROW, int OUT_STRIDE, int CODES_STRIDE, int GRADIENT_STRIDE>
__device__ void scatter_add(real* out, const real* codes, const real* gradient, int row_start, int batch_size) {
  const int lookup_count = batch_size * CODES_PER_ROW;
  auto get_row = [&](int i) { return clamp_index(codes[i / CODES_PER_ROW * CODES_STRIDE + i % CODES_PER_ROW], ROW_COUNT); };
  bool is_referenced = false;
  for (int i = threadIdx.x; i < lookup_count; i += THREAD_COUNT) is_referenced |= get_row(i) / 4 == row_start / 4;
  if (!__syncthreads_or(is_referenced)) return;
  for (int e = threadIdx.x / 32; e < 4 * WIDTH; e += WARP_COUNT) {
    const int row = row_start + e / WIDTH, column = e % WIDTH;
    real sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x % 32; i < lookup_count; i += 32)
      sum += get_row(i) == row ? gradient[i / CODES_PER_ROW * GRADIENT_STRIDE + i % CODES_PER_ROW * WIDTH + column] : real(0);
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0 && row < ROW_COUNT) out[row * OUT_STRIDE + column] += sum;
  }
}

// counters[0] is the step index within the run, and counters[1] the offset into the row order.
extern "C" __global__ void advance_counters(long long* counters, long long batch_size, long long step_count) {
  counters[0] += step_count;
  counters[1] += step_count * batch_size;
}
