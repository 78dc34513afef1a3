// Convolution of an image of four channels. A pixel is eight bytes at most, too narrow for TMA, so a
// block brings a patch to shared memory once, and gathers each window from there.
//
// One step of K is QUADS of taps, and each thread of a quad takes one tap of each.

template <class P, class Tiling, class T>
struct Stem : Patch<P, Tiling> {
  using Base = Patch<P, Tiling>;
  using Tiling::COLUMNS, Tiling::SLABS, Base::THREADS, Base::first_column;

  static constexpr int WORDS = sizeof(T), QUADS = 2 / WORDS;  // WORDS in a pixel
  static constexpr int TAPS = P::K / 4, STEPS = ceil_div(TAPS, 4 * QUADS);

  using Pixel = Vector<u32, WORDS>;
  using Fragments = uint4[COLUMNS / 16][32];  // one step's weights, for each lane
  using Acc = typename Tiling::Acc;
  using Arithmetic = typename Tiling::Arithmetic;
  using Accumulators = Acc[SLABS][COLUMNS / 8][4];

  Fragments* const weights;
  Pixel* const patch = reinterpret_cast<Pixel*>(weights + STEPS);

  template <class Epilogue>
  void run(const T* x, const void* w, Epilogue& epilogue) const {
    fetch_weights(static_cast<const Pixel*>(w));
    await_predecessor();
    fetch_patch(x);
    cp_async_commit();

    // How far this thread's tap of each quad lies from a window's corner.
    const u32 lane = threadIdx.x % 32;
    u32 shifts[STEPS * QUADS];
    EACH(quad, STEPS * QUADS) shifts[quad] = Base::shift(quad * 4 + lane % 4);
    cp_async_wait_and_sync<0>();

    Base::each_turn([&](u32 first) {
      // Of each slab, a thread takes result `lane / 4` and the one 8 after it.
      const Pixel* corners[SLABS * 2];
      EACH(i, SLABS * 2) corners[i] = patch + Base::corner(first + i * 8 + lane / 4);
      Accumulators acc = {};
      multiply(acc, corners, shifts, lane);
      finish(acc, first, lane, epilogue);
    });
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
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < Base::PIXELS; i += THREADS) {
      const auto [inside, pixel] = this->input(i);
      cp_async<sizeof(Pixel)>(patch + i, x + u64(inside ? pixel : 0) * 4, inside);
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
      const auto [inside, m] = this->output(first + i * 8 + lane / 4);
      const u32 n = first_column + group * 32 + lane % 4 * 8;
      Acc total[8];
      EACH(j, 8) total[j] = acc[i / 2][group * 4 + j / 2][i % 2 * 2 + j % 2];
      if (inside && n < P::N) epilogue.store(m, n, epilogue.compute(m, n, total));
    }
  }
};

// Hands `epilogue` eight channels at a time. This awaits the kernel ahead.
template <class Tiling, class Problem, class T, class Epilogue>
void stem(Problem problem, const T* x, const void* w, u32 block, Epilogue epilogue) {
  using Kernel = Stem<Problem, Tiling, T>;
  extern __shared__ __align__(16) char shared[];
  Kernel{{{}, problem, block}, reinterpret_cast<typename Kernel::Fragments*>(shared)}.run(x, w, epilogue);
}
