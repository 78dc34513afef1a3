// Each block of one kernel finds the range of its share. Each block of the next merges them all.

struct alignas(8) Range {
  float low, high;
};

// Widens a range to hold every thread's. NaN wins.
template <int THREADS>
void merge_ranges(float& low, float& high) {
  constexpr int WARPS = THREADS / 32;
  __shared__ float of_warps[2][WARPS];
  auto greater = [](float a, float b) { return fn_max(a, b); };
  float ends[2] = {-low, high};
  team_combine<32, 1, THREADS>(ends, greater);
  EACH(i, 2) if (threadIdx.x % 32 == 0) of_warps[i][threadIdx.x / 32] = ends[i];
  __syncthreads();
  EACH(i, 2) ends[i] = of_warps[i][threadIdx.x % WARPS];
  team_combine<WARPS, 1, THREADS>(ends, greater);
  low = -ends[0], high = ends[1];
}

// Reads past L1, which may be stale until a kernel has awaited its predecessor.
template <class T, int WIDTH>
Vector<T, WIDTH> load_from_l2(const T* from) {
  Vector<T, WIDTH> vector;
  if constexpr (sizeof(vector) < 16) {
    u16 halves[sizeof(vector) / 2];
    EACH(i, sizeof(vector) / 2)
      asm volatile("ld.global.cg.u16 %0, [%1];" : "=h"(halves[i]) : "l"(reinterpret_cast<const u16*>(from) + i));
    memcpy(&vector, halves, sizeof(vector));
  } else {
    u32 words[sizeof(vector) / 16][4];
    EACH(i, sizeof(vector) / 16)
      asm volatile("ld.global.cg.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words[i][0]), "=r"(words[i][1]), "=r"(words[i][2]), "=r"(words[i][3])
                   : "l"(reinterpret_cast<const char*>(from) + 16 * i));
    memcpy(&vector, words, sizeof(vector));
  }
  return vector;
}

// A thread's share of the tensor, in rounds of ITEMS vectors that are loaded together.
template <int THREADS, int WIDTH, int ITEMS, class T>
struct Share {
  const T* x;
  i64 count, step, first = i64(blockIdx.x * THREADS + threadIdx.x) * WIDTH;
  Vector<T, WIDTH> held[ITEMS];

  Share(const T* x, i64 count, int blocks) : x(x), count(count), step(blocks * THREADS * WIDTH) { fetch(); }

  void fetch() {
    EACH(item, ITEMS) if (const i64 at = first + item * step; at < count)
      held[item] = load_from_l2<T, WIDTH>(x + at);
  }

  // Calls `visitor(at, values)` for each vector.
  template <class Visitor>
  void visit(Visitor visitor) {
    NO_UNROLL for (; first < count; first += ITEMS * step, fetch())
      EACH(item, ITEMS) if (const i64 at = first + item * step; at < count) {
        float values[WIDTH];
        EACH(i, WIDTH) values[i] = held[item].lane[i];
        visitor(at, values);
      }
  }
};

template <int THREADS, int WIDTH, int ITEMS, class T>
void find_ranges(const T* x, i64 count, int blocks, Range* ranges) {
  await_predecessor();
  float low = 0, high = 0;
  Share<THREADS, WIDTH, ITEMS, T>(x, count, blocks).visit([&](i64, float (&values)[WIDTH]) {
    EACH(i, WIDTH) low = fn_min(low, values[i]), high = fn_max(high, values[i]);
  });
  merge_ranges<THREADS>(low, high);
  if (threadIdx.x == 0) ranges[blockIdx.x] = {low, high};
}

template <int THREADS, int WIDTH, int ITEMS, class T>
void quantize_to_range(const T* x, i64 count, int blocks, const Range* ranges, u8* codes,
                       float* scale_out, u8* zero_out) {
  // This kernel starts only once `find_ranges` has seen `x` finished, so `x` loads beside it.
  Share<THREADS, WIDTH, ITEMS, T> share(x, count, blocks);
  await_predecessor();
  const Range own_range = threadIdx.x < blocks ? ranges[threadIdx.x] : Range{};
  float low = own_range.low, high = own_range.high;
  merge_ranges<THREADS>(low, high);
  const float scale = low == high ? 1.f : (high - low) / 255.f, inverse = 1 / scale;
  const float zero = rounded_within(-low / scale, 0, 255) - ROUNDER;
  if (blockIdx.x == 0 && threadIdx.x == 0) *scale_out = scale, *zero_out = zero;
  // Division less its guards against extreme exponents, which float16 does not have.
  auto in_steps = [&](float value) {
    const float rough = value * inverse;
    return is_same<T, f16> ? fmaf(fmaf(-rough, scale, value), inverse, rough) : value / scale;
  };
  share.visit([&](i64 at, float (&values)[WIDTH]) {
    u8 own[WIDTH];
    EACH(i, WIDTH) own[i] = __float_as_int(rounded_within(in_steps(values[i]), -zero, 255 - zero) + zero);
    store(own, codes + at);
  });
}
