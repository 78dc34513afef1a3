// The two ways in which a block of the GEMM on mma.sync brings its inputs to shared memory.
//
// Each `fetch`es one step into the rows of a stage, and says at which of them a pixel finds each of
// the step's taps. In one round of copies, a thread takes a CHUNK of terms from one row.

template <class Problem, class Tiling>
struct Copies {
  static constexpr int THREADS = Tiling::WARPS_DOWN * Tiling::WARPS_ACROSS * Tiling::SLICES * 32;
  static constexpr int CHUNK = Problem::CHANNELS % 8 ? 4 : 8, IN_A_ROW = Tiling::DEPTH / CHUNK;
  static constexpr int ROWS_AT_ONCE = THREADS / IN_A_ROW;

  static int term() { return threadIdx.x % IN_A_ROW * CHUNK; }

  // Calls `copy(round, row)` for this thread's share of so many rows.
  template <int ROWS, class Copy>
  static void over(Copy copy) {
    EACH(round, ceil_div(ROWS, ROWS_AT_ONCE)) {
      const int row = round * ROWS_AT_ONCE + threadIdx.x / IN_A_ROW;
      if (ROWS % ROWS_AT_ONCE == 0 || row < ROWS) copy(round, row);
    }
  }
};

// A pixel of the input, which may lie in its padding.
template <class P>
struct Pixel {
  int z, y, x, offset;

  // `plane` counts the planes of all images' results.
  static Pixel at(u32 plane, int row, int column) {
    const int z = int(plane % P::OUT_DEPTH) * P::STRIDE_D - P::PAD_FRONT;
    const int y = row - P::PAD_TOP, x = column - P::PAD_LEFT, image = plane / P::OUT_DEPTH;
    return {z, y, x, (((image * P::DEPTH + z) * P::HEIGHT + y) * P::WIDTH + x) * P::PIXEL_STRIDE};
  }

  bool reaches_plane(int dz) const { return !(P::PADDED && P::IS_3D) || u32(z + dz) < P::DEPTH; }
  bool reaches(int dy, int dx) const { return !P::PADDED || (u32(y + dy) < P::HEIGHT && u32(x + dx) < P::WIDTH); }
};

// im2col: a row for each of the tile's pixels, which holds the next DEPTH terms of its window.
template <class P, class Tiling>
struct Windows {
  using C = Copies<P, Tiling>;
  static constexpr int ROWS = Tiling::ROWS, TAPS = 1;

  Pixel<P> corners[ceil_div(ROWS, C::ROWS_AT_ONCE)];

  explicit Windows(int first_row) {
    C::template over<ROWS>([&](int round, int row) {
      const u32 m = min(first_row + row, P::M - 1), line = m / P::OUT_WIDTH;
      corners[round] = Pixel<P>::at(line / P::OUT_HEIGHT, line % P::OUT_HEIGHT * P::STRIDE_H, m % P::OUT_WIDTH * P::STRIDE_W);
    });
  }

  static int row_of(int first_row, int pixel) { return pixel; }
  static constexpr int shift_of(int tap) { return 0; }

  // This thread's first term of a step, and whether there is one.
  static u32 term_of(int step) { return step * Tiling::DEPTH + C::term(); }
  static bool has_terms(int step) { return term_of(step) < P::K; }

  template <class Row>
  void fetch(Row* stage, const u16* x, int step) const {
    constexpr bool SEVERAL_TAPS = P::K > P::CHANNELS;
    const u32 k = term_of(step), tap = SEVERAL_TAPS ? k / P::CHANNELS : 0, line = tap / P::TAPS_W;
    const int dz = line / P::TAPS_H * P::DILATION_D, dy = line % P::TAPS_H * P::DILATION_H;
    const int dx = tap % P::TAPS_W * P::DILATION_W;
    const int shift = ((dz * P::HEIGHT + dy) * P::WIDTH + dx) * P::PIXEL_STRIDE + k - tap * P::CHANNELS;
    C::template over<ROWS>([&](int round, int row) {
      const Pixel<P>& corner = corners[round];
      const bool inside = has_terms(step) && corner.reaches_plane(dz) && corner.reaches(dy, dx);
      cp_async<C::CHUNK * 2, SEVERAL_TAPS>(&stage[row][C::term()], x + (inside ? corner.offset + shift : 0), inside);
    });
  }
};

// A row for each pixel that the tile's windows cover, so that each is loaded once for all taps of a
// plane. With their padding, the planes are read as one long line, of which the patch is a stretch:
//
//      . . . . . . . .          # the corners of the tile's windows
//      . . . # # # + +          + what else the patch holds
//      # # # # # # + +
//      # # + + + + + +          A tap lies as far from its corner for every pixel.
//      + + + + + + + +
//      + + + + . . . .
//
// A step is DEPTH channels of one plane of the filter.
template <class P, class Tiling>
struct Patch {
  using C = Copies<P, Tiling>;
  static constexpr int ROWS = Tiling::PATCH, TAPS = P::TAPS_H * P::TAPS_W;
  static constexpr int WIDTH = (P::OUT_WIDTH - 1) * P::STRIDE_W + (P::TAPS_W - 1) * P::DILATION_W + 1;
  static constexpr int HEIGHT = (P::OUT_HEIGHT - 1) * P::STRIDE_H + (P::TAPS_H - 1) * P::DILATION_H + 1;
  static constexpr int STEPS_IN_A_PLANE = ceil_div(P::CHANNELS, Tiling::DEPTH);

  Pixel<P> pixels[ceil_div(ROWS, C::ROWS_AT_ONCE)];
  u32 wanted = 0;  // a bit for each round whose pixel is in its plane, and in some window

  explicit Patch(int first_row) {
    const u32 first = corner_of(first_row), last = corner_of(first_row + Tiling::ROWS - 1) + shift_of(TAPS - 1);
    C::template over<ROWS>([&](int round, int row) {
      const u32 place = first + row, line = place / WIDTH;
      pixels[round] = Pixel<P>::at(line / HEIGHT, line % HEIGHT, place % WIDTH);
      wanted |= u32(place <= last && pixels[round].reaches(0, 0)) << round;
    });
  }

  static u32 corner_of(int row) {
    const u32 m = min(row, P::M - 1), line = m / P::OUT_WIDTH;
    return (line / P::OUT_HEIGHT * HEIGHT + line % P::OUT_HEIGHT * P::STRIDE_H) * WIDTH + m % P::OUT_WIDTH * P::STRIDE_W;
  }

  static int row_of(int first_row, int pixel) { return corner_of(first_row + pixel) - corner_of(first_row); }
  static constexpr int shift_of(int tap) { return tap / P::TAPS_W * P::DILATION_H * WIDTH + tap % P::TAPS_W * P::DILATION_W; }

  static u32 channel_of(u32 step) { return step % STEPS_IN_A_PLANE * Tiling::DEPTH + C::term(); }
  static u32 term_of(u32 step) { return step / STEPS_IN_A_PLANE * TAPS * P::CHANNELS + channel_of(step); }
  static bool has_terms(int step) { return channel_of(step) < P::CHANNELS && term_of(step) < P::K; }

  template <class Row>
  void fetch(Row* stage, const u16* x, u32 step) const {
    const int dz = step / STEPS_IN_A_PLANE * P::DILATION_D;
    const int shift = dz * P::HEIGHT * P::WIDTH * P::PIXEL_STRIDE + channel_of(step);
    C::template over<ROWS>([&](int round, int row) {
      const bool inside = has_terms(step) && wanted >> round & 1 && pixels[round].reaches_plane(dz);
      cp_async<C::CHUNK * 2>(&stage[row][C::term()], x + (inside ? pixels[round].offset + shift : 0), inside);
    });
  }
};

template <class P, class Tiling, bool IS_PATCH = (Tiling::PATCH > 0)>
struct InputsOf { using Type = Windows<P, Tiling>; };

template <class P, class Tiling>
struct InputsOf<P, Tiling, true> { using Type = Patch<P, Tiling>; };
