// Each block of one kernel finds the range of its share. Each block of the next merges them all.

// Widens a range to hold every thread's. NaN wins.
template <int THREADS>
void merge_ranges(float& low, float& high) {
  float ends[2] = {-low, high};
  team_combine<THREADS, 1, THREADS>(ends, [](float a, float b) { return fn_max(a, b); });
  low = -ends[0], high = ends[1];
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
      held[item] = *reinterpret_cast<const Vector<T, WIDTH>*>(x + at);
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
void find_ranges(const T* x, i64 count, int blocks, float2* ranges) {
  float low = 0, high = 0;
  Share<THREADS, WIDTH, ITEMS, T>(x, count, blocks).visit([&](i64, float (&values)[WIDTH]) {
    EACH(i, WIDTH) low = fn_min(low, values[i]), high = fn_max(high, values[i]);
  });
  merge_ranges<THREADS>(low, high);
  if (threadIdx.x == 0) ranges[blockIdx.x] = {low, high};
}

template <int THREADS, int WIDTH, int ITEMS, class T>
void quantize_to_range(const T* x, i64 count, int blocks, const float2* ranges, u8* codes,
                       float* scale_out, u8* zero_out) {
  Share<THREADS, WIDTH, ITEMS, T> share(x, count, blocks);
  float low = 0, high = 0;
  for (int i = threadIdx.x; i < blocks; i += THREADS)
    low = fn_min(low, ranges[i].x), high = fn_max(high, ranges[i].y);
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
