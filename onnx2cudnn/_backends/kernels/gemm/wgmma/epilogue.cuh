// The epilogue, which makes a warp's accumulators into outputs of type T and stores them.
//
// Each warp has its own BUFFERS, from OFFSET on in shared memory. A buffer is a TMA box of 16 rows by
// BOX_N columns. A residual arrives by TMA in the same buffers that the outputs then leave from.
//
// The generated `op(m, n, acc, residual)` makes two adjacent accumulators of each product into outputs.

template <class C, class T, int OFFSET>
struct TmaEpilogue {
  using Pixels = typename C::Pixels;
  using Acc = typename C::Acc;
  using Fragment = Acc[C::ACC_PER_MMA];
  using State = PipelineState<C::BUFFERS>;

  static constexpr int BOX_N = C::BOX_N, BOXES = ceil_div(C::OUT_TILE_N, BOX_N), BOX_BYTES = 16 * BOX_N * C::OUT_BYTES;
  // 8-bit outputs leave room for two sets of buffers, so that a residual can arrive a whole tile early.
  static constexpr int SETS = C::RESIDUAL && C::OUT_BYTES == 1 ? 2 : 1;
  static constexpr int SHARED_BYTES = ceil_div(C::WARPS, C::SPLIT_K) * SETS * C::BUFFERS * BOX_BYTES;
  static constexpr int BARRIERS = C::WARPS;

  const Pixels& pixels;
  char* const shared;
  const Barrier residual_loaded;  // for each warp
  const TensorMap &output, &residual;
  const int warp, lane;

  // This warp's part of a tile: the first of its 16 rows in MMA 0, and the address of its buffers.
  struct WarpTile {
    int m, n, group;
    u32 buffers;
  };

  // `count` is how many tiles this block has started before this one.
  WarpTile part_of(Tile tile, u32 count) const {
    return {tile.m + warp / 4 % C::WARPGROUPS * C::MMAS_M * 64 + warp % 4 * 16, tile.n, tile.group,
            shared_address(shared) + OFFSET + (warp / C::SPLIT_K * SETS + count / C::CONSUMERS % SETS) * C::BUFFERS * BOX_BYTES};
  }

  // The first of this thread's two channels among the eight from a tile's `column` on, kept in bounds.
  int channel(const WarpTile& tile, int column) const {
    const int n = tile.n + column + lane % 4 * 2;
    return C::first_channel(tile.group) + (C::OUT_N % C::OUT_TILE_N ? min(n, C::OUT_N - 2) : n);
  }

  void prefetch_descriptors() const { output.prefetch(), residual.prefetch(); }

  // One thread calls it.
  void load_residual(const WarpTile& tile) const {
    tma_store_wait<0>();
    residual_loaded[warp].arrive_expect_tx(C::BUFFERS * BOX_BYTES);
    const auto origin = pixels.origin(tile.m, tile.group);
    EACH(i, C::BUFFERS)
      pixels.at_box(origin, i % C::MMAS_M * 64, tile.n + i / C::MMAS_M * BOX_N,
                    [&](auto... at) { tma_load(tile.buffers + i * BOX_BYTES, residual, residual_loaded[warp], at...); });
  }

  void wait_residual(int count) const { residual_loaded[warp].wait(count / C::CONSUMERS % 2); }

  template <class Op>
  void store(const typename C::Accumulators& acc, const WarpTile& tile, State& state, Op& op) const {
    const auto origin = pixels.origin(tile.m, tile.group);
    auto at_row = [&](int offset, auto&&... others) { return op(pixels.output_row(origin, offset), others...); };
    EACH(box, BOXES) EACH(mma, C::MMAS_M) {
      const u32 slot = BOXES * C::MMAS_M % C::BUFFERS ? state.stage : (box * C::MMAS_M + mma) % C::BUFFERS;
      const u32 buffer = tile.buffers + slot * BOX_BYTES;
      if constexpr (C::OUT_BYTES == 0) {
        store_directly(acc[mma], tile, box, mma, op);
        continue;
      } else if constexpr (C::OUT_BYTES != 2) {
        stage_pairs(buffer, acc[mma], tile, box, mma, at_row);
      } else {
        stage_fragments(buffer, acc[mma], tile, box, mma, at_row);
      }
      if (elect_one())
        pixels.at_box(origin, mma * 64, tile.n + box * BOX_N, [&](auto... at) { tma_store(buffer, output, at...); });
      state.advance();
    }
  }

  // A block must not exit while TMA still reads its buffers.
  void drain() const { tma_store_wait<0>(); }

  // This thread's two accumulators of each product, among the eight from `column` on, in its row `r`.
  static Vector<Acc[2], C::PRODUCTS> pairs_at(const Fragment& acc, int column, int r) {
    Vector<Acc[2], C::PRODUCTS> pairs;
    EACH(product, C::PRODUCTS) EACH(i, 2) pairs.lane[product][i] = acc[(product * C::OUT_TILE_N + column) / 2 + r * 2 + i];
    return pairs;
  }

  // Runs `op` on one box of 16-bit outputs, in pieces of 16 columns, and leaves it in `buffer` for TMA.
  template <class Op>
  void stage_fragments(u32 buffer, const Fragment& acc, const WarpTile& tile, int box, int mma, Op& op) const {
    auto address = [&](int piece) { return buffer + fragment_row<BOX_N * 2>(piece); };
    auto exists = [&](int piece) { return box * BOX_N + piece * 16 < C::OUT_TILE_N; };

    u32 pairs[BOX_N / 16][4] = {};
    EACH(piece, BOX_N / 16)
      if (C::RESIDUAL && exists(piece)) ldmatrix(pairs[piece], address(piece));

    EACH(piece, BOX_N / 16) if (exists(piece)) EACH(i, 4) {
      const int column = box * BOX_N + piece * 16 + i / 2 * 8;
      const int row = mma * 64 + i % 2 * 8 + lane / 4;
      const float added[2] = {T::from_bits(pairs[piece][i]), T::from_bits(pairs[piece][i] >> 16)};
      const float2 result = op(row, channel(tile, column), pairs_at(acc, column, i % 2).lane, added);
      pairs[piece][i] = pack(T(), result.x, result.y);
    }

    if (!C::RESIDUAL) {
      tma_store_wait<C::BUFFERS - 1>();
      __syncwarp();
    }
    EACH(piece, BOX_N / 16) if (exists(piece)) stmatrix(pairs[piece], address(piece));
    tma_store_fence();
  }

  // The same for outputs of one byte or four, which ldmatrix and stmatrix cannot move.
  template <class Op>
  void stage_pairs(u32 buffer, const Fragment& acc, const WarpTile& tile, int box, int mma, Op& op) const {
    if (!C::RESIDUAL) {
      tma_store_wait<C::BUFFERS - 1>();
      __syncwarp();
    }
    constexpr int PITCH = BOX_N * C::OUT_BYTES;
    EACH(piece, BOX_N / 16) if (box * BOX_N + piece * 16 < C::OUT_TILE_N) {
      Vector<T, 2>* places[4];
      Vector<T, 2> pairs[4] = {};
      EACH(i, 4) {
        const u32 byte = (piece * 16 + i / 2 * 8 + threadIdx.x % 4 * 2) * C::OUT_BYTES;
        const u32 offset = swizzled<PITCH>(lane / 4 * PITCH + byte / 16 * 16) + i % 2 * 8 * PITCH + byte % 16;
        places[i] = reinterpret_cast<Vector<T, 2>*>(shared + (buffer - shared_address(shared)) + offset);
        if (C::RESIDUAL) pairs[i] = *places[i];
      }
      EACH(i, 4) {
        const int column = box * BOX_N + piece * 16 + i / 2 * 8;
        pairs[i] = op(mma * 64 + i % 2 * 8 + lane / 4, channel(tile, column), pairs_at(acc, column, i % 2).lane, pairs[i]);
      }
      EACH(i, 4) *places[i] = pairs[i];
    }
    tma_store_fence();
  }

  // Where TMA cannot store the outputs, `op` does.
  template <class Op>
  void store_directly(const Fragment& acc, const WarpTile& tile, int box, int mma, Op& op) const {
    const int top = tile.m + mma * 64;
    EACH(n8, BOX_N / 8) if (const int column = box * BOX_N + n8 * 8; column < C::OUT_TILE_N) EACH(r, 2) {
      const int m = top + r * 8 + lane / 4, n = tile.n + column + lane % 4 * 2;
      if (m < pixels.p.M && n < C::OUT_N) op(m, n, pairs_at(acc, column, r).lane, 0);
    }
  }
};
