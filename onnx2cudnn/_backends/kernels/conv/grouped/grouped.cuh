// Convolution in groups of few channels. TMA is slow over rows as short as one group's, and wgmma
// idles on so few columns. So a block copies a patch of several groups, and multiplies them in turn.
//
// Memory moves in chunks of 16 bytes, and one MMA sums two of them. A filter's chunks run through
// its taps with no gap, so an MMA may straddle two taps, and 24 channels need no padding to 32.

// Each lane of a quad has four pairs. Pair i of lane j changes places with pair j of lane i.
inline void transpose_quad(float (&pairs)[8]) {
  EACH(bit, 2) EACH(low, 8) if (const int high = low | 2 << bit; high != low) {
    const bool is_upper = threadIdx.x >> bit & 1;
    const float taken = __shfl_xor_sync(~0u, is_upper ? pairs[low] : pairs[high], 1 << bit);
    pairs[low] = is_upper ? taken : pairs[low], pairs[high] = is_upper ? pairs[high] : taken;
  }
}

template <class P, class Tiling, class T>
struct Grouped : Patch<P, Tiling> {
  using Base = Patch<P, Tiling>;
  using Tiling::COLUMNS, Tiling::SLABS;

  static constexpr int LANES = 16 / sizeof(T), GROUPS = COLUMNS / P::N, OCTETS = P::N / 8;
  static constexpr int IN_A_TAP = P::CHANNELS / LANES, IN_A_FILTER = P::K / LANES, IN_A_PIXEL = GROUPS * IN_A_TAP;
  // Odd pitches keep the eight rows of an ldmatrix in different banks.
  static constexpr int PIXEL_PITCH = IN_A_PIXEL | 1, FILTER_PITCH = ceil_div(IN_A_FILTER, 4) * 4 + 1;

  using Accumulators = float[SLABS][GROUPS * OCTETS][4];

  uint4* const weights;
  uint4* const patch = weights + COLUMNS * FILTER_PITCH;
  const u32 lane = threadIdx.x % 32;

  template <class Epilogue>
  void run(const T* x, const T* w, Epilogue& epilogue) const {
    fetch_weights(w);
    await_predecessor();
    fetch_patch(x);
    cp_async_commit();
    cp_async_wait_and_sync<0>();
    Base::each_turn([&](u32 first) {
      Accumulators acc = {};
      multiply(acc, first);
      finish(acc, first, epilogue);
    });
  }

  void fetch_weights(const T* w) const {
    for (u32 i = threadIdx.x; i < COLUMNS * FILTER_PITCH; i += Base::THREADS) {
      const u32 n = this->first_column + i / FILTER_PITCH, chunk = i % FILTER_PITCH;
      const bool inside = chunk < IN_A_FILTER && n < P::GROUPS * P::N;
      cp_async<16>(weights + i, w + (inside ? n * P::K + chunk * LANES : 0), inside);
    }
  }

  void fetch_patch(const T* x) const {
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < Base::PIXELS * IN_A_PIXEL; i += Base::THREADS) {
      const u32 pixel = i / IN_A_PIXEL, chunk = i % IN_A_PIXEL;
      const u32 channel = u32(this->first_column) / P::N * P::CHANNELS + chunk * LANES;
      const auto from = this->input(pixel);
      const bool inside = from.inside && channel < P::GROUPS * P::CHANNELS;
      cp_async<16>(patch + pixel * PIXEL_PITCH + chunk, x + (inside ? u64(from.pixel) * P::PIXEL_STRIDE + channel : 0), inside);
    }
  }

  // Where the inputs for a chunk of a filter lie, from the corner of a window.
  static constexpr u32 offset_of(int chunk) { return Base::shift(chunk / IN_A_TAP) * PIXEL_PITCH + chunk % IN_A_TAP; }

  void multiply(Accumulators& acc, u32 first) const {
    const uint4* corners[SLABS];
    EACH(slab, SLABS) corners[slab] = patch + Base::corner(first + slab * 16 + lane % 16) * PIXEL_PITCH;
    const uint4* filters = weights + lane % 8 * FILTER_PITCH + lane / 8;
    EACH(quad, ceil_div(IN_A_FILTER, 4)) EACH(group, GROUPS) {
      u32 b[OCTETS][4];
      EACH(j, OCTETS) ldmatrix<false>(b[j], filters + (group * P::N + j * 8) * FILTER_PITCH + quad * 4);
      EACH(pair, 2) if (const int chunk = quad * 4 + pair * 2; chunk < IN_A_FILTER) EACH(slab, SLABS) {
        const bool has_second = chunk + 1 < IN_A_FILTER;
        u32 a[4];
        ldmatrix<false>(a, corners[slab] + group * IN_A_TAP + (has_second && lane >= 16 ? offset_of(chunk + 1) : offset_of(chunk)));
        if (!has_second) a[2] = a[3] = 0;  // its weights are zeros, which would make NaN of an infinity
        EACH(j, OCTETS) mma_sync(typename Tiling::Arithmetic(), acc[slab][group * OCTETS + j], a, b[j][pair * 2], b[j][pair * 2 + 1]);
      }
    }
  }

  // A quad holds eight channels of a pixel between its lanes. Of four such octets, each lane takes one.
  template <class Epilogue>
  void finish(const Accumulators& acc, u32 first, Epilogue& epilogue) const {
    constexpr int IN_A_ROW = GROUPS * OCTETS;
    EACH(four, SLABS * 2 * IN_A_ROW / 4) {
      float totals[8];
      EACH(i, 8) {
        const int octet = four * 4 + i / 2, row = octet / IN_A_ROW;
        totals[i] = acc[row / 2][octet % IN_A_ROW][row % 2 * 2 + i % 2];
      }
      transpose_quad(totals);
      const u32 octet = four * 4 + lane % 4, n = this->first_column + octet % IN_A_ROW * 8;
      const auto [inside, m] = this->output(first + octet / IN_A_ROW * 8 + lane / 4);
      if (inside && n < P::GROUPS * P::N) epilogue.store(m, n, epilogue.compute(m, n, totals));
    }
  }
};

// Hands `epilogue` eight channels at a time. This awaits the kernel ahead.
template <class Tiling, class Problem, class T, class Epilogue>
void grouped(Problem problem, const T* x, const T* w, u32 block, Epilogue epilogue) {
  extern __shared__ __align__(16) char shared[];
  Grouped<Problem, Tiling, T>{{{}, problem, block}, reinterpret_cast<uint4*>(shared)}.run(x, w, epilogue);
}
