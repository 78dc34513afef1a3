// Which pixels the rows of a tile stand for, and how TMA moves their inputs and results.
//
// As a rule, rows are pixels in their order in memory, and a step loads one tap of each window. So
// a 3x3 convolution reads each input nine times, which takes longer than multiplying it by few
// columns. With PATCH, a tile is a piece of a strip of the image, eight pixels wide:
//
//        +-----------+      A step loads the tile and its halo once, for all the TAPS in a plane.
//        | +-------+ |      Each tap's slabs are then a view of that patch, some pixels further on.
//        | |slab 0 | |      wgmma undoes TMA's swizzle by address, so a view may start at any pixel.
//        | |slab 1 | |
//        | +-------+ |      Rows count down one strip after another, and some lie outside the image.
//        +-----------+

template <class P, class Tiling>
struct Rows {
  static constexpr bool PATCH = Tiling::PATCH;
  static constexpr int PER_TILE = Tiling::WARPGROUPS * Tiling::SLABS * 64, PITCH = Tiling::DEPTH * 2;
  static constexpr int TAPS_IN_A_PLANE = P::TAPS_DOWN * P::TAPS_ACROSS, TAPS = PATCH ? TAPS_IN_A_PLANE : 1;
  static constexpr int PLANES = P::M / (P::OUT_WIDTH * P::OUT_HEIGHT);  // of all images
  static constexpr int STRIPS = ceil_div(P::OUT_WIDTH, 8);
  static constexpr int PER_STRIP = ceil_div(P::OUT_HEIGHT * 8, PER_TILE) * PER_TILE;
  static constexpr int COUNT = PATCH ? PLANES * STRIPS * PER_STRIP : P::M;

  // A stage holds LINES of ACROSS pixels, and a slab takes eight pixels from each of eight lines.
  static constexpr int ACROSS = 8 + (PATCH ? (P::TAPS_ACROSS - 1) * P::DILATION_ACROSS : 0);
  static constexpr int LINES = PER_TILE / 8 + (PATCH ? (P::TAPS_DOWN - 1) * P::DILATION_DOWN : 0);
  static constexpr int LINE_BYTES = ACROSS * PITCH, LOADED_BYTES = LINES * LINE_BYTES;

  struct Pixel {
    int x, y, plane;
  };

  static Pixel pixel_of(u32 row) {
    if constexpr (PATCH)
      return {int(row / PER_STRIP % STRIPS * 8 + row % 8), int(row % PER_STRIP / 8), int(row / (PER_STRIP * STRIPS))};
    else
      return {int(row % P::OUT_WIDTH), int(row / P::OUT_WIDTH % P::OUT_HEIGHT), int(row / (P::OUT_WIDTH * P::OUT_HEIGHT))};
  }

  // Its row among the results, or that of a neighbour if it has none.
  static int result_of(int row, int group) {
    if constexpr (!PATCH) return Phase<P>(group).pixel(min(row, P::M - 1));
    const auto [x, y, plane] = pixel_of(row);
    return Phase<P>(group).pixel(min(x, P::OUT_WIDTH - 1), min(y, P::OUT_HEIGHT - 1), min(plane, PLANES - 1));
  }

  // Where in a stage the view for one of its TAPS starts.
  static constexpr int tap_offset(int tap) {
    return tap / P::TAPS_ACROSS * P::DILATION_DOWN * LINE_BYTES + tap % P::TAPS_ACROSS * P::DILATION_ACROSS * PITCH;
  }

  // TMA's coordinate for a step within a tap. It counts floats, since it rounds them to TF32.
  static int channel_of(u32 step) { return step * (Tiling::IS_TF32 ? Tiling::DEPTH / 2 : Tiling::DEPTH); }

  // For the tile from `row` on. To TMA, the groups of a convolution are its images.
  static void load_inputs(u32 stage, const TensorMap& inputs, Barrier done, u32 row, int group, u32 tap, int channel) {
    const auto [x, y, plane] = pixel_of(row);
    const int left = x * P::STRIDE_ACROSS - P::PAD_LEFT, top = y * P::STRIDE_DOWN - P::PAD_TOP;
    const int front = plane % P::OUT_DEPTH * P::STRIDE_DEEP - P::PAD_FRONT;
    const int image = plane / P::OUT_DEPTH + (P::IS_TRANSPOSED ? 0 : group);
    const Phase<P> phase(group);
    const u32 dx = (PATCH ? 0 : tap % P::TAPS_ACROSS * P::DILATION_ACROSS) + phase.across.shift();
    const u32 dy = (P::IS_VOLUME ? tap % TAPS_IN_A_PLANE : tap) / P::TAPS_ACROSS * P::DILATION_DOWN;
    const u32 dz = tap / TAPS_IN_A_PLANE * P::DILATION_DEEP + phase.deep.shift();
    if constexpr (PATCH) tma_load(stage, inputs, done, channel, left + dx, top + phase.down.shift(), front + dz, image);
    else if constexpr (!Tiling::IM2COL) tma_load(stage, inputs, done, channel, row);
    else if constexpr (P::IS_VOLUME) tma_load_im2col(stage, inputs, done, channel, left, top, front, image, dx, dy, dz);
    else tma_load_im2col(stage, inputs, done, channel, left, top, image, dx, dy);
  }

  // Calls `move` with TMA's coordinates for a box of results that is 16 rows high.
  template <class Move>
  static void at_box(int row, int group, int column, Move move) {
    const int word = column * Tiling::RESULT_BYTES / 2;
    const auto [x, y, plane] = pixel_of(row);
    if constexpr (PATCH && P::IS_TRANSPOSED) move(word, x, y, plane, Phase<P>(group).pixel());
    else if constexpr (PATCH) move(word, x, y, plane);
    else if constexpr (P::GROUPS > 1) move(word, row, group, 0);
    else move(word, row);
  }
};
