// Each block of one kernel finds the range of its share. Each block of the next merges them all.

// Widens a range to hold every thread's. NaN wins.
template <int THREADS>
void merge_ranges(float& low, float& high) {
  float ends[2] = {-low, high};
  team_combine<THREADS, 1, THREADS>(ends, [](float a, float b) { return fn_max(a, b); });
  low = -ends[0], high = ends[1];
}

// Calls `visit(at, values)` for this thread's vectors of WIDTH elements.
template <int WIDTH, class T, class Visit>
void visit_share(const T* x, i64 count, int blocks, Visit visit) {
  _Pragma("unroll 4")
  for (i64 at = i64(blockIdx.x * blockDim.x + threadIdx.x) * WIDTH; at < count; at += blocks * blockDim.x * WIDTH) {
    float values[WIDTH];
    load(values, x + at);
    visit(at, values);
  }
}

template <int THREADS, int WIDTH, class T>
void find_ranges(const T* x, i64 count, int blocks, float2* ranges) {
  float low = 0, high = 0;
  visit_share<WIDTH>(x, count, blocks, [&](i64, float (&values)[WIDTH]) {
    EACH(i, WIDTH) low = fn_min(low, values[i]), high = fn_max(high, values[i]);
  });
  merge_ranges<THREADS>(low, high);
  if (threadIdx.x == 0) ranges[blockIdx.x] = {low, high};
}

template <int THREADS, int WIDTH, class T>
void quantize_to_range(const T* x, i64 count, int blocks, const float2* ranges, u8* codes,
                       float* scale_out, u8* zero_out) {
  float low = 0, high = 0;
  for (int i = threadIdx.x; i < blocks; i += THREADS)
    low = fn_min(low, ranges[i].x), high = fn_max(high, ranges[i].y);
  merge_ranges<THREADS>(low, high);
  float scale = low == high ? 1.f : (high - low) / 255.f;
  float zero = rounded_within(-low / scale, 0, 255) - ROUNDER;
  if (blockIdx.x == 0 && threadIdx.x == 0) *scale_out = scale, *zero_out = zero;
  visit_share<WIDTH>(x, count, blocks, [&](i64 at, float (&values)[WIDTH]) {
    u8 own[WIDTH];
    EACH(i, WIDTH) own[i] = __float_as_int(rounded_within(values[i] / scale, -zero, 255 - zero) + zero);
    store(own, codes + at);
  });
}
