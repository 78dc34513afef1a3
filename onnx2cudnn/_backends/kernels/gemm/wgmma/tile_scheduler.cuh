// A static persistent tile scheduler: cluster c takes tiles c, c + CLUSTERS, and so on, up to the last live row.
//
// The blocks of a cluster either take MULTICAST adjacent tiles along M, which share their weights, or
// SPLIT_K parts of one tile. Tiles are rasterised in bands, so that weights are reused from L2: first
// along M for BAND tiles, then along N, and then band by band.

template <class C>
struct TileScheduler {
  static constexpr int TILES_N_PER_GROUP = ceil_div(C::OUT_N, C::OUT_TILE_N);
  static constexpr int TILES_N = C::P::GROUPS * TILES_N_PER_GROUP;
  static constexpr int CLUSTER_SIZE = C::MULTICAST * C::SPLIT_K, STRIDE = C::CLUSTERS;

  const int all_rows;
  const int backwards;  // reverses M, to start on the rows that the previous kernel left in L2
  const int* const live_rows;  // as `Source.live_rows` says. Each stands for ROWS_OF_EACH here, or else that is 0
  const int tiles_m = ceil_div(rows(), C::TILE_M * C::MULTICAST), tiles = tiles_m * TILES_N;
  const int rank = blockIdx.x % CLUSTER_SIZE, first_index = blockIdx.x / CLUSTER_SIZE;
  const int first_k_tile = C::SPLIT_K > 1 ? rank * C::K_TILES : 0;

  // At least one, so that some block awaits the kernel ahead.
  int rows() const {
    if constexpr (C::ROWS_OF_EACH == 0) return all_rows;
    else return live_rows ? max(*live_rows * C::ROWS_OF_EACH, 1) : all_rows;
  }

  // This block's share of the tile numbered `index`.
  Tile tile(u32 index) const { return {m_of(index), n_of(index), group_of(index)}; }

  static u32 band_start(u32 index) { return index / (C::BAND * TILES_N) * C::BAND; }
  u32 band_height(u32 index) const {
    return C::BAND > 1 && tiles_m % C::BAND ? min(C::BAND, tiles_m - band_start(index)) : C::BAND;
  }

  int m_of(u32 index) const {
    const int forwards = band_start(index) + index % (C::BAND * TILES_N) % band_height(index);
    const int tile_m = backwards ? tiles_m - 1 - forwards : forwards;
    return (tile_m * C::MULTICAST + rank % C::MULTICAST) * C::TILE_M;
  }

  // Counts through all groups. It never changes for a block where TILES_N divides the stride.
  u32 tile_n_of(u32 index) const {
    if (C::BAND == 1 && STRIDE % TILES_N == 0) return u32(first_index) % TILES_N;
    return index % (C::BAND * TILES_N) / band_height(index);
  }

  int group_of(u32 index) const { return C::P::GROUPS > 1 ? tile_n_of(index) / TILES_N_PER_GROUP : 0; }
  int n_of(u32 index) const { return (tile_n_of(index) - group_of(index) * TILES_N_PER_GROUP) * C::OUT_TILE_N; }
};
