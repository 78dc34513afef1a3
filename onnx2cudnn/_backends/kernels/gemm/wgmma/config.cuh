// The sizes that the parts of the Hopper GEMM share. `Problem` is that of gemm/problem.py, for each of
// its GROUPS or phases. K is counted in 16-bit words: two 8-bit values are one, and a float is two.
//
//                                  TILE_N
//                                +---------+
//                                | weights | TILE_K
//                      TILE_K    +---------+
//                    +--------+  +---------+
//                    |        |  |  MMA 0  |  warpgroup 0     Each of a warpgroup's MMAS_M wgmmas
//                    |        |  |  MMA 1  |                  takes 64 rows, 16 to a warp.
//             TILE_M | inputs |  +---------+
//                    |        |  |  MMA 0  |  warpgroup 1
//                    |        |  |  MMA 1  |
//                    +--------+  +---------+
//
// Two PRODUCTS of one input, as in SwiGLU, each take half of TILE_N. A thread then holds both
// accumulators of each of its outputs, and neither product is ever stored.

template <class Problem, class Tiling>
struct GemmConfig : Tiling {
  using P = Problem;
  using Pixels = PixelMap<Problem, Tiling>;

  static constexpr int TILE_M = Pixels::TILE_M, TAPS = Pixels::TAPS;  // TAPS in a stage
  static constexpr int OUT_N = P::N / Tiling::PRODUCTS, OUT_TILE_N = Tiling::TILE_N / Tiling::PRODUCTS;
  static constexpr int K_TILES_PER_TAP = ceil_div(P::CHANNELS, Tiling::TILE_K);
  static constexpr int K_TILES = P::K / P::CHANNELS / TAPS * K_TILES_PER_TAP / Tiling::SPLIT_K;  // of one block
  // The wgmmas in a K tile. Those that would see only TMA's zero fill are left out.
  static constexpr int K_STEPS = K_TILES_PER_TAP == 1 ? ceil_div(P::CHANNELS, 16) : Tiling::TILE_K / 16;
  static constexpr int WARPS_PER_CONSUMER = Tiling::WARPGROUPS * 4;
  static constexpr int WARPS = Tiling::CONSUMERS * WARPS_PER_CONSUMER;  // less the producers

  // A thread's share of a tile, laid out as codegen/mma.cuh says.
  static constexpr int ACC_PER_MMA = Tiling::TILE_N / 2;
  using Accumulators = typename Tiling::Acc[Tiling::MMAS_M][ACC_PER_MMA];

  // The first output channel of a group. The phases of a transposed convolution all have the same.
  static int first_channel(int group) { return P::IS_TRANSPOSED ? 0 : group * OUT_N; }
};

// An output tile, by its first row, and its first column within its group.
struct Tile {
  int m, n, group;
};
