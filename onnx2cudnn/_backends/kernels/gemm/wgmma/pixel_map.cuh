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
//
// In a signal of one axis, a STRIP is as wide as a tile, which so lies along one line.

template <class P, class Tiling>
struct PixelMap {
  static constexpr bool PATCH = Tiling::PATCH;
  static constexpr int TILE_M = Tiling::WARPGROUPS * Tiling::MMAS_M * 64, PITCH = Tiling::TILE_K * 2;
  static constexpr int TAPS_IN_A_PLANE = P::TAPS_H * P::TAPS_W, TAPS = PATCH ? TAPS_IN_A_PLANE : 1;
  // A stage holds LINES of LINE_PIXELS pixels. An MMA takes eight octets of them, OCTET_BYTES apart.
  static constexpr int STRIP = Tiling::STRIP;
  static constexpr int LINE_PIXELS = STRIP + (PATCH ? (P::TAPS_W - 1) * P::DILATION_W : 0);
  static constexpr int LINES = TILE_M / STRIP + (PATCH ? (P::TAPS_H - 1) * P::DILATION_H : 0);
  static constexpr int LINE_BYTES = LINE_PIXELS * PITCH, LOADED_BYTES = LINES * LINE_BYTES;
  static constexpr int OCTET_BYTES = STRIP == 8 ? LINE_BYTES : 8 * PITCH;

  const P p;  // in a bucket, M and the images' sizes are known only at run time
  const int planes = u32(p.M) / (p.OUT_WIDTH * p.OUT_HEIGHT);  // of all images
  const int strips = ceil_div(p.OUT_WIDTH, STRIP), per_strip = ceil_div(p.OUT_HEIGHT * STRIP, TILE_M) * TILE_M;
  const int rows = PATCH ? planes * strips * per_strip : p.M;

  struct Pixel {
    int x, y, plane;
  };

  Pixel pixel_of(u32 row) const {
    if constexpr (PATCH)
      return {int(row / per_strip % strips * STRIP + row % STRIP), int(row % per_strip / STRIP), int(row / per_strip / strips)};
    else
      return {int(row % p.OUT_WIDTH), int(row / p.OUT_WIDTH % p.OUT_HEIGHT), int(row / p.OUT_WIDTH / p.OUT_HEIGHT)};
  }

  // The first of some rows within one tile. Dividing by true sizes is slow, so it is done once for them all.
  struct Origin {
    int row, group;
    Pixel pixel;
  };

  Origin origin(int row, int group) const { return {row, group, pixel_of(row)}; }

  // The row of the output that a GEMM row is stored in. One outside the image gets a neighbour's.
  int output_row(const Origin& from, u32 offset) const {
    const Phase<P> phase(from.group);
    if constexpr (!PATCH) return phase.pixel(p, min(from.row + int(offset), p.M - 1));
    const int x = from.pixel.x + offset % STRIP, y = from.pixel.y + offset / STRIP;
    return phase.pixel(p, min(x, p.OUT_WIDTH - 1), min(y, p.OUT_HEIGHT - 1), min(from.pixel.plane, planes - 1));
  }

  // Where in a stage the view for one of its TAPS starts.
  static constexpr int tap_offset(int tap) {
    return tap / P::TAPS_W * P::DILATION_H * LINE_BYTES + tap % P::TAPS_W * P::DILATION_W * PITCH;
  }

  // TMA's coordinate for a K tile within a tap. It counts floats, since it rounds them to TF32.
  static int channel_of(u32 k_tile) { return k_tile * (Tiling::IS_TF32 ? Tiling::TILE_K / 2 : Tiling::TILE_K); }

  // Loads one stage of inputs for a tile. To TMA, the groups of a convolution are its images.
  void load_inputs(u32 stage, const TensorMap& inputs, Barrier done, const Origin& tile, u32 tap, int channel) const {
    const auto [x, y, plane] = tile.pixel;
    const int left = x * P::STRIDE_W - P::PAD_LEFT, top = y * P::STRIDE_H - P::PAD_TOP;
    const int front = u32(plane) % p.OUT_DEPTH * P::STRIDE_D - P::PAD_FRONT;
    const int image = u32(plane) / p.OUT_DEPTH + (P::IS_TRANSPOSED ? 0 : tile.group);
    const Phase<P> phase(tile.group);
    const u32 dx = (PATCH ? 0 : tap % P::TAPS_W * P::DILATION_W) + phase.w.shift();
    const u32 dy = (P::IS_3D ? tap % TAPS_IN_A_PLANE : tap) / P::TAPS_W * P::DILATION_H;
    const u32 dz = tap / TAPS_IN_A_PLANE * P::DILATION_D + phase.d.shift();
    if constexpr (PATCH) tma_load(stage, inputs, done, channel, left + dx, top + phase.h.shift(), front + dz, image);
    else if constexpr (!Tiling::IM2COL) tma_load(stage, inputs, done, channel, tile.row);
    else if constexpr (P::IS_3D) tma_load_im2col(stage, inputs, done, channel, left, top, front, image, dx, dy, dz);
    else tma_load_im2col(stage, inputs, done, channel, left, top, image, dx, dy);
  }

  // Calls `move` with TMA's coordinates for a box of the output that is 16 rows high, `offset` rows on.
  template <class Move>
  void at_box(const Origin& from, int offset, int column, Move move) const {
    const int word = column * Tiling::OUT_BYTES / 2, row = from.row + offset;
    const int x = from.pixel.x + offset % STRIP, y = from.pixel.y + offset / STRIP, plane = from.pixel.plane;
    if constexpr (PATCH && P::IS_TRANSPOSED) move(word, x, y, plane, Phase<P>(from.group).pixel(p));
    else if constexpr (PATCH && P::GROUPS > 1) move(word, x, y, plane, from.group);
    else if constexpr (PATCH) move(word, x, y, plane);
    else if constexpr (P::GROUPS > 1) move(word, row, from.group, 0);
    else move(word, row);
  }
};
