// A block's share of a convolution on mma.sync, which it computes from one patch of an image in shared
// memory. `Problem` is that of gemm/problem.py.
//
//            PATCH_COLUMNS
//         +-----------------+                     ACROSS
//         | +------+        |                 +------------+
//   PATCH | |window|        |   x weights ->  | warp 0 | 1 | DOWN    for COLUMNS channels
//    ROWS | +------+        |                 | | 2 |  ... |
//         +-----------------+                 +------------+
//
// Pixels count along the rows of the patch, and results along those of the block. Warps take SLABS
// of 16 results in turn.

template <class P, class Tiling>
struct Patch : Tiling {
  using Tiling::DOWN, Tiling::ACROSS, Tiling::COLUMNS, Tiling::PATCH_COLUMNS;

  static constexpr int PIXELS = Tiling::PATCH_ROWS * PATCH_COLUMNS, RESULTS = DOWN * ACROSS;
  static constexpr int THREADS = Tiling::WARPS * 32, TILES_DEEP = ceil_div(P::GROUPS * P::N, COLUMNS);

  const P p;  // in a bucket, the images' sizes are known only at run time
  const u32 block;

  const u32 tiles_down = ceil_div(p.OUT_HEIGHT, DOWN), tiles_across = ceil_div(p.OUT_WIDTH, ACROSS);
  const int first_column = block % TILES_DEEP * COLUMNS;
  const int left = block / TILES_DEEP % tiles_across * ACROSS;
  const int top = block / TILES_DEEP / tiles_across % tiles_down * DOWN;
  const int image = block / TILES_DEEP / tiles_across / tiles_down;

  // A pixel of a whole tensor, unless it lies outside the image.
  struct Place {
    bool inside;
    u32 pixel;
  };

  Place input(u32 pixel) const {
    const u32 row = top * P::STRIDE_H - P::PAD_TOP + pixel / PATCH_COLUMNS;
    const u32 column = left * P::STRIDE_W - P::PAD_LEFT + pixel % PATCH_COLUMNS;
    return {row < p.HEIGHT && column < p.WIDTH, (image * p.HEIGHT + row) * p.WIDTH + column};
  }

  Place output(u32 result) const {
    const u32 row = top + result / ACROSS, column = left + result % ACROSS;
    return {result < RESULTS && row < p.OUT_HEIGHT && column < p.OUT_WIDTH, (image * p.OUT_HEIGHT + row) * p.OUT_WIDTH + column};
  }

  // The pixel at which a result's window starts, and how far a tap lies from there.
  static u32 corner(u32 result) {
    result = min(result, RESULTS - 1u);
    return result / ACROSS * P::STRIDE_H * PATCH_COLUMNS + result % ACROSS * P::STRIDE_W;
  }
  static constexpr u32 shift(u32 tap) { return tap / P::TAPS_W * P::DILATION_H * PATCH_COLUMNS + tap % P::TAPS_W * P::DILATION_W; }

  // Calls `compute` with the first result of each of this warp's turns.
  template <class Compute>
  static void each_turn(Compute compute) {
    NO_UNROLL for (u32 first = threadIdx.x / 32 * Tiling::SLABS * 16; first < RESULTS; first += Tiling::WARPS * Tiling::SLABS * 16)
      compute(first);
  }
};
