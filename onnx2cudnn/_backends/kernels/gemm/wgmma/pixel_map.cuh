// Maps the rows of an implicit GEMM to output pixels, and gives TMA's coordinates for them.
//
// As a rule, rows are pixels in their order in memory, and a K tile is one filter tap, which TMA
// gathers in im2col mode. A 3x3 convolution then reads each input nine times, which takes longer
// than the MMAs where N is small. With PATCH, a tile is a piece of a strip of the image, 8 pixels wide:
//
//        +-----------+      A stage holds the tile and its halo once, for all the TAPS in a plane.
//        | +-------+ |      Each tap's A operand is then a view of that patch, some pixels further on.
//        | | MMA 0 | |      wgmma undoes TMA's swizzle by address, so a view may start at any pixel.
//        | | MMA 1 | |
//        | +-------+ |      Rows count down one strip after another, and some lie outside the image.
//        +-----------+

template <class P, class Tiling>
struct PixelMap {
  static constexpr bool PATCH = Tiling::PATCH;
  static constexpr int TILE_M = Tiling::WARPGROUPS * Tiling::MMAS_M * 64, PITCH = Tiling::TILE_K * 2;
  static constexpr int TAPS_IN_A_PLANE = P::TAPS_H * P::TAPS_W, TAPS = PATCH ? TAPS_IN_A_PLANE : 1;
  static constexpr int PLANES = P::M / (P::OUT_WIDTH * P::OUT_HEIGHT);  // of all images
  static constexpr int STRIPS = ceil_div(P::OUT_WIDTH, 8);
  static constexpr int PER_STRIP = ceil_div(P::OUT_HEIGHT * 8, TILE_M) * TILE_M;
  static constexpr int ROWS = PATCH ? PLANES * STRIPS * PER_STRIP : P::M;

  // A stage holds LINES of LINE_PIXELS pixels, and an MMA takes eight pixels from each of eight lines.
  static constexpr int LINE_PIXELS = 8 + (PATCH ? (P::TAPS_W - 1) * P::DILATION_W : 0);
  static constexpr int LINES = TILE_M / 8 + (PATCH ? (P::TAPS_H - 1) * P::DILATION_H : 0);
  static constexpr int LINE_BYTES = LINE_PIXELS * PITCH, LOADED_BYTES = LINES * LINE_BYTES;

  struct Pixel {
    int x, y, plane;
  };

  static Pixel pixel_of(u32 row) {
    if constexpr (PATCH)
      return {int(row / PER_STRIP % STRIPS * 8 + row % 8), int(row % PER_STRIP / 8), int(row / (PER_STRIP * STRIPS))};
    else
      return {int(row % P::OUT_WIDTH), int(row / P::OUT_WIDTH % P::OUT_HEIGHT), int(row / (P::OUT_WIDTH * P::OUT_HEIGHT))};
  }

  // The row of the output that a GEMM row is stored in. One outside the image gets a neighbour's.
  static int output_row(int row, int group) {
    if constexpr (!PATCH) return Phase<P>(group).pixel(min(row, P::M - 1));
    const auto [x, y, plane] = pixel_of(row);
    return Phase<P>(group).pixel(min(x, P::OUT_WIDTH - 1), min(y, P::OUT_HEIGHT - 1), min(plane, PLANES - 1));
  }

  // Where in a stage the view for one of its TAPS starts.
  static constexpr int tap_offset(int tap) {
    return tap / P::TAPS_W * P::DILATION_H * LINE_BYTES + tap % P::TAPS_W * P::DILATION_W * PITCH;
  }

  // TMA's coordinate for a K tile within a tap. It counts floats, since it rounds them to TF32.
  static int channel_of(u32 k_tile) { return k_tile * (Tiling::IS_TF32 ? Tiling::TILE_K / 2 : Tiling::TILE_K); }

  // Loads one stage of inputs for the tile from `row` on. To TMA, the groups of a convolution are its images.
  static void load_inputs(u32 stage, const TensorMap& inputs, Barrier done, u32 row, int group, u32 tap, int channel) {
    const auto [x, y, plane] = pixel_of(row);
    const int left = x * P::STRIDE_W - P::PAD_LEFT, top = y * P::STRIDE_H - P::PAD_TOP;
    const int front = plane % P::OUT_DEPTH * P::STRIDE_D - P::PAD_FRONT;
    const int image = plane / P::OUT_DEPTH + (P::IS_TRANSPOSED ? 0 : group);
    const Phase<P> phase(group);
    const u32 dx = (PATCH ? 0 : tap % P::TAPS_W * P::DILATION_W) + phase.w.shift();
    const u32 dy = (P::IS_3D ? tap % TAPS_IN_A_PLANE : tap) / P::TAPS_W * P::DILATION_H;
    const u32 dz = tap / TAPS_IN_A_PLANE * P::DILATION_D + phase.d.shift();
    if constexpr (PATCH) tma_load(stage, inputs, done, channel, left + dx, top + phase.h.shift(), front + dz, image);
    else if constexpr (!Tiling::IM2COL) tma_load(stage, inputs, done, channel, row);
    else if constexpr (P::IS_3D) tma_load_im2col(stage, inputs, done, channel, left, top, front, image, dx, dy, dz);
    else tma_load_im2col(stage, inputs, done, channel, left, top, image, dx, dy);
  }

  // Calls `move` with TMA's coordinates for a box of the output that is 16 rows high.
  template <class Move>
  static void at_box(int row, int group, int column, Move move) {
    const int word = column * Tiling::OUT_BYTES / 2;
    const auto [x, y, plane] = pixel_of(row);
    if constexpr (PATCH && P::IS_TRANSPOSED) move(word, x, y, plane, Phase<P>(group).pixel());
    else if constexpr (PATCH) move(word, x, y, plane);
    else if constexpr (P::GROUPS > 1) move(word, row, group, 0);
    else move(word, row);
  }
};
