// Convolution of an image of four channels. A pixel is eight bytes at most, too narrow for TMA, so a
// block brings a patch to shared memory once, and gathers each window from there.
// `Problem` is that of gemm/mma/gemm.cuh.
//
//            PATCH_COLUMNS
//         +-----------------+                     ACROSS
//         | +------+        |                 +------------+
//   PATCH | |window|        |   x weights ->  | warp 0 | 1 | DOWN    for COLUMNS channels
//    ROWS | +------+        |                 | | 2 |  ... |
//         +-----------------+                 +------------+
//
// Warps take SLABS of 16 pixels in turn. One step of K is QUADS of taps, and each thread of a quad
// takes one tap of each.

template <class Problem, class Tiling, class T>
struct Stem : Tiling {
  using P = Problem;
  using Tiling::DOWN, Tiling::ACROSS, Tiling::COLUMNS, Tiling::SLABS, Tiling::WARPS;

  static constexpr int WORDS = sizeof(T), QUADS = 2 / WORDS;  // WORDS in a pixel
  static constexpr int THREADS = WARPS * 32, TAPS = P::K / 4, STEPS = ceil_div(TAPS, 4 * QUADS);
  static constexpr int PITCH = Tiling::PATCH_COLUMNS, PATCH_PIXELS = Tiling::PATCH_ROWS * PITCH;
  static constexpr int TILES_DEEP = ceil_div(P::N, COLUMNS);

  using Pixel = Vector<u32, WORDS>;
  using Fragments = uint4[COLUMNS / 16][32];  // one step's weights, for each lane
  using Acc = typename Tiling::Acc;
  using Arithmetic = typename Tiling::Arithmetic;
  using Accumulators = Acc[SLABS][COLUMNS / 8][4];

  const P p;  // in a bucket, the images' sizes are known only at run time
  Fragments* const weights;
  const u32 block;

  Pixel* const patch = reinterpret_cast<Pixel*>(weights + STEPS);
  const u32 tiles_down = ceil_div(p.OUT_HEIGHT, DOWN), tiles_across = ceil_div(p.OUT_WIDTH, ACROSS);
  const int first_column = block % TILES_DEEP * COLUMNS;
  const int left = block / TILES_DEEP % tiles_across * ACROSS;
  const int top = block / TILES_DEEP / tiles_across % tiles_down * DOWN;
  const int image = block / TILES_DEEP / tiles_across / tiles_down;

  template <class Epilogue>
  void run(const T* x, const void* w, Epilogue& epilogue) const {
    fetch_weights(static_cast<const Pixel*>(w));
    await_predecessor();
    fetch_patch(x);
    cp_async_commit();

    // How far this thread's tap of each quad lies from a window's corner.
    const u32 lane = threadIdx.x % 32;
    u32 shifts[STEPS * QUADS];
    EACH(quad, STEPS * QUADS) {
      const u32 tap = quad * 4 + lane % 4;
      shifts[quad] = tap / P::TAPS_W * P::DILATION_H * PITCH +
                     tap % P::TAPS_W * P::DILATION_W;
    }
    cp_async_wait_and_sync<0>();

    NO_UNROLL for (u32 first = threadIdx.x / 32 * SLABS * 16; first < DOWN * ACROSS;
                   first += WARPS * SLABS * 16) {
      const Pixel* corners[SLABS * 2];
      find_windows(corners, first, lane);
      Accumulators acc = {};
      multiply(acc, corners, shifts, lane);
      finish(acc, first, lane, epilogue);
    }
  }

  // Weights lie in the order of their fragments, and so that a thread's results are eight adjacent
  // channels.
  void fetch_weights(const Pixel* w) const {
    for (u32 i = threadIdx.x; i < COLUMNS * STEPS * QUADS * 4; i += THREADS) {
      const u32 tap = i % (STEPS * QUADS * 4), n = i / (STEPS * QUADS * 4);
      const u32 fragment = n / 32 * 4 + n % 8 / 2, column = n % 32 / 8 * 2 + n % 2;
      const bool inside = tap < TAPS && first_column + n < P::N;
      uint4& pair = weights[tap / 4 / QUADS][fragment / 2][column * 4 + tap % 4];
      cp_async<sizeof(Pixel)>(reinterpret_cast<Pixel*>(&pair) + fragment % 2 * QUADS + tap / 4 % QUADS,
                                w + (inside ? (first_column + n) * TAPS + tap : 0), inside);
    }
  }

  void fetch_patch(const T* x) const {
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < PATCH_PIXELS; i += THREADS) {
      const u32 row = top * P::STRIDE_H - P::PAD_TOP + i / PITCH;
      const u32 column = left * P::STRIDE_W - P::PAD_LEFT + i % PITCH;
      const bool inside = row < p.HEIGHT && column < p.WIDTH;
      const T* pixel = x + u64(inside ? (image * p.HEIGHT + row) * p.WIDTH + column : 0) * 4;
      cp_async<sizeof(Pixel)>(patch + i, pixel, inside);
    }
  }

  // Of each slab, a thread takes pixel `lane / 4` and the one 8 after it.
  void find_windows(const Pixel* (&corners)[SLABS * 2], u32 first, u32 lane) const {
    EACH(i, SLABS * 2) {
      const u32 pixel = min(first + i * 8 + lane / 4, DOWN * ACROSS - 1u);
      corners[i] =
          patch + pixel / ACROSS * P::STRIDE_H * PITCH + pixel % ACROSS * P::STRIDE_W;
    }
  }

  void multiply(Accumulators& acc, const Pixel* (&corners)[SLABS * 2], const u32 (&shifts)[STEPS * QUADS],
                u32 lane) const {
    EACH(step, STEPS) {
      u32 inputs[SLABS][4];
      EACH(i, SLABS * 2) EACH(part, QUADS) {
        const int quad = step * QUADS + part;
        const bool is_tap = quad * 4 + 3 < TAPS || quad * 4 + lane % 4 < TAPS;
        const Pixel pixel = is_tap ? corners[i][shifts[quad]] : Pixel{};
        EACH(word, WORDS) inputs[i / 2][i % 2 + 2 * (part + word)] = pixel.lane[word];
      }
      EACH(j, COLUMNS / 16) {
        const uint4 pair = weights[step][j][lane];
        EACH(slab, SLABS) {
          mma_sync(Arithmetic(), acc[slab][j * 2], inputs[slab], pair.x, pair.y);
          mma_sync(Arithmetic(), acc[slab][j * 2 + 1], inputs[slab], pair.z, pair.w);
        }
      }
    }
  }

  template <class Epilogue>
  void finish(const Accumulators& acc, u32 first, u32 lane, Epilogue& epilogue) const {
    EACH(i, SLABS * 2) EACH(group, COLUMNS / 32) {
      const u32 pixel = first + i * 8 + lane / 4;
      const u32 row = top + pixel / ACROSS, column = left + pixel % ACROSS;
      const u32 n = first_column + group * 32 + lane % 4 * 8;
      Acc total[8];
      EACH(j, 8) total[j] = acc[i / 2][group * 4 + j / 2][i % 2 * 2 + j % 2];
      const u32 m = (image * p.OUT_HEIGHT + row) * p.OUT_WIDTH + column;
      if (pixel < DOWN * ACROSS && row < p.OUT_HEIGHT && column < p.OUT_WIDTH && n < P::N)
        epilogue.store(m, n, epilogue.compute(m, n, total));
    }
  }
};

// Hands `epilogue` eight channels at a time. This awaits the kernel ahead.
template <class Tiling, class Problem, class T, class Epilogue>
void stem(Problem problem, const T* x, const void* w, u32 block, Epilogue epilogue) {
  using Kernel = Stem<Problem, Tiling, T>;
  extern __shared__ __align__(16) char shared[];
  Kernel{{}, problem, reinterpret_cast<typename Kernel::Fragments*>(shared), block}.run(x, w, epilogue);
}
