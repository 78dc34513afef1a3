// An implicit GEMM on mma.sync. A matrix multiplication is the case of a 1x1 window over one line of
// pixels. Terms are counted in 16-bit words, so that two 8-bit codes make one.
//
// `Problem` has M pixels by N channels of results, over K = the window's taps x CHANNELS. Adjacent
// columns come from INTERLEAVED equal parts of the weights in turn. A block computes one tile:
//
//                                  COLUMNS
//                            +-----------------+
//                            |     weights     | DEPTH
//                   DEPTH    +-----------------+
//                +--------+  +--------+--------+
//                |        |  | warp 0 | warp 1 |
//           ROWS | inputs |  +--------+--------+ WARPS_DOWN
//                |        |  | warp 2 | warp 3 |
//                +--------+  +--------+--------+
//                                WARPS_ACROSS
//
// It takes STEPS along K, and cp.async loads up to STAGES - 1 of them ahead. Where tiles are too few to
// fill the GPU, K is divided: SLICES such sets of warps share each step, and the SPLIT blocks of a
// cluster each take some of the steps.

struct NoPrologue {};

template <class P, class Tiling>
struct Gemm : Tiling {
  using Tiling::ROWS, Tiling::COLUMNS, Tiling::DEPTH, Tiling::STEPS, Tiling::STAGES, Tiling::LANES;
  using Tiling::WARPS_DOWN, Tiling::WARPS_ACROSS, Tiling::SLICES, Tiling::SPLIT;
  using Acc = typename Tiling::Acc;
  using C = Copies<P, Tiling>;
  using Inputs = typename InputsOf<P, Tiling>::Type;

  static constexpr int WARP_ROWS = ROWS / WARPS_DOWN, WARP_COLUMNS = COLUMNS / WARPS_ACROSS;
  static constexpr int PLACES = WARPS_DOWN * WARPS_ACROSS, PARTS = SLICES * SPLIT;
  static constexpr int TILES_DOWN = ceil_div(P::M, ROWS), TILES_ACROSS = ceil_div(P::N, COLUMNS);
  static constexpr int BUFFERS = STAGES < STEPS ? STAGES : STEPS, TAPS = Inputs::TAPS;

  // The inputs, and then each tap's weights. Eight words of padding keep rows in different banks.
  using Stage = u16[Inputs::ROWS + TAPS * COLUMNS][DEPTH + 8];
  using Accumulators = Acc[WARP_ROWS / 16][WARP_COLUMNS / 8][4];
  using Partials = Vector<Acc, 4>[PARTS][WARP_ROWS / 16][WARP_COLUMNS / 8][32];  // of one place

  const u16 *const x, *const w;
  Stage* const stages;
  const u32 block;

  const int rank = blockIdx.x % SPLIT, tile = block / SPLIT, first_step = rank * STEPS;
  const int matrix = P::MATRICES > 1 ? tile / (TILES_DOWN * TILES_ACROSS) : 0;
  const int first_row = (tile / TILES_ACROSS - matrix * TILES_DOWN) * ROWS, first_column = tile % TILES_ACROSS * COLUMNS;
  const int lane = threadIdx.x % 32, place = threadIdx.x / 32 % PLACES, slice = SLICES > 1 ? threadIdx.x / 32 / PLACES : 0;
  const int warp_row = place / WARPS_ACROSS * WARP_ROWS, warp_column = place % WARPS_ACROSS * WARP_COLUMNS;
  const Inputs inputs{first_row};

  template <class Prologue, class Epilogue>
  void run(Prologue& prologue, Epilogue& epilogue) const {
    fill_pipeline();
    Accumulators acc = {};
    NO_UNROLL for (u32 step = 0; step < STEPS; ++step) {
      cp_async_wait<STAGES - 2>();
      if constexpr (!is_same<Prologue, NoPrologue>) transform_inputs(step, prologue);
      __syncthreads();
      if (u32 ahead = step + STAGES - 1; ahead < STEPS) fetch_weights(ahead), fetch_inputs(ahead);
      cp_async_commit();
      multiply(acc, stages[step % BUFFERS]);
    }
    if constexpr (PARTS > 1)
      if (!add_up_parts(acc)) return;
    finish(acc, epilogue);
  }

  void fetch_inputs(u32 step) const {
    inputs.fetch(stages[step % BUFFERS], x + matrix * P::M * P::PIXEL_STRIDE, first_step + step);
  }

  // Rows of weights lie in such an order that the sums which a thread gets are LANES adjacent columns.
  void fetch_weights(u32 step) const {
    constexpr bool MANY_TILES = P::M > 1 << 15 && TAPS == 1;
    const int k = Inputs::term_of(first_step + step);
    C::template over<TAPS * COLUMNS>([&](int, u32 row) {
      const u32 tap = TAPS > 1 ? row / COLUMNS : 0, at = row - tap * COLUMNS;
      const u32 n = first_column + at / (4 * LANES) * 4 * LANES + at % 8 / 2 * LANES + at % (4 * LANES) / 8 * 2 + at % 2;
      const u32 channel = matrix * P::N + n % P::INTERLEAVED * (P::N / P::INTERLEAVED) + n / P::INTERLEAVED;
      const bool inside = Inputs::has_terms(first_step + step) && (P::N % COLUMNS == 0 || n < P::N);
      cp_async<C::CHUNK * 2, MANY_TILES>(&stages[step % BUFFERS][Inputs::ROWS + row][C::term()],
                                         w + (inside ? channel * P::K + tap * P::CHANNELS + k : 0), inside);
    });
  }

  // Weights do not depend on the kernel before this one, so they load while it still runs.
  void fill_pipeline() const {
    EACH(step, STAGES - 1) if (step < STEPS) fetch_weights(step);
    await_predecessor();
    EACH(step, STAGES - 1) {
      if (step < STEPS) fetch_inputs(step);
      cp_async_commit();
    }
  }

  // Each thread takes what it copied itself, which it can see with no barrier.
  template <class Prologue>
  void transform_inputs(u32 step, Prologue& prologue) const {
    if (Inputs::has_terms(first_step + step))
      C::template over<ROWS>([&](int, int row) {
        auto* terms = reinterpret_cast<typename Tiling::Arithmetic*>(&stages[step % BUFFERS][row][C::term()]);
        prologue(min(first_row + row, P::M - 1), Inputs::term_of(first_step + step), terms);
      });
  }

  void multiply(Accumulators& acc, const Stage& stage) const {
    const auto* weight_rows = &stage[Inputs::ROWS + warp_column + lane / 16 * 8 + lane % 8];
    EACH(tap, TAPS) EACH(piece, DEPTH / 16 / SLICES) {
      const int k = (piece * SLICES + slice) * 16;
      u32 a[WARP_ROWS / 16][4], b[WARP_COLUMNS / 16][4];
      EACH(j, WARP_COLUMNS / 16) ldmatrix<false>(b[j], &weight_rows[tap * COLUMNS + j * 16][k + lane / 8 % 2 * 8]);
      EACH(i, WARP_ROWS / 16) {
        const int row = Inputs::row_of(first_row, warp_row + i * 16 + lane % 16) + Inputs::shift_of(tap);
        ldmatrix<false>(a[i], &stage[row][k + lane / 16 * 8]);
      }
      EACH(i, WARP_ROWS / 16) EACH(j, WARP_COLUMNS / 8)
        mma_sync(typename Tiling::Arithmetic(), acc[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }

  // Gives whether this is the warp that has got its place's totals. Blocks take the places in turn.
  bool add_up_parts(Accumulators& acc) const {
    // Other blocks write while this one may still multiply, so with a split the stages are not reused.
    Partials& partials = reinterpret_cast<Partials*>(stages + (SPLIT > 1 ? BUFFERS : 0))[place / SPLIT];
    const int owner = place % SPLIT;
    if constexpr (SPLIT > 1) cluster_wait();
    else __syncthreads();

    auto& sent = (*(SPLIT > 1 ? in_block(&partials, owner) : &partials))[rank * SLICES + slice];
    EACH(i, WARP_ROWS / 16) EACH(j, WARP_COLUMNS / 8) store(acc[i][j], sent[i][j][lane].lane);
    if constexpr (SPLIT > 1) cluster_arrive(), cluster_wait();
    else __syncthreads();

    if (rank != owner || slice) return false;
    EACH(part, PARTS) EACH(i, WARP_ROWS / 16) EACH(j, WARP_COLUMNS / 8) {
      const Vector<Acc, 4> sums = partials[part][i][j][lane];
      EACH(l, 4) acc[i][j][l] = part ? acc[i][j][l] + sums.lane[l] : sums.lane[l];
    }
    return true;
  }

  template <class Epilogue>
  void finish(const Accumulators& acc, Epilogue& epilogue) const {
    constexpr int OWN_ROWS = WARP_ROWS / 8, GROUPS = WARP_COLUMNS / (4 * LANES);
    const int top = first_row + warp_row + lane / 4, left = first_column + warp_column + lane % 4 * LANES;
    const int above = matrix * P::M;

    Acc sums[LANES];
    decltype(epilogue.compute(0, 0, sums)) results[GROUPS][OWN_ROWS];
    EACH(group, GROUPS) EACH(row, OWN_ROWS) {
      EACH(l, LANES) sums[l] = acc[row / 2][(group * LANES + l) / 2][row % 2 * 2 + l % 2];
      const int m = top + row * 8, n = left + group * 4 * LANES;
      results[group][row] = epilogue.compute(above + (P::M % ROWS ? min(m, P::M - 1) : m),
                                             P::N % COLUMNS ? min(n, P::N - LANES) : n, sums);
    }
    EACH(row, OWN_ROWS) EACH(group, GROUPS) {
      const int m = top + row * 8, n = left + group * 4 * LANES;
      if ((P::M % ROWS == 0 || m < P::M) && (P::N % COLUMNS == 0 || n < P::N))
        epilogue.store(above + m, n, results[group][row]);
    }
  }
};

// This awaits the kernel ahead. `prologue(m, k, terms)` changes eight terms of a matrix's row in place.
template <class Tiling, class P, class Epilogue, class Prologue = NoPrologue>
void gemm(P, const void* x, const void* w, u32 block, Epilogue epilogue, Prologue prologue = {}) {
  using Kernel = Gemm<P, Tiling>;
  extern __shared__ __align__(16) char shared[];
  if constexpr (Tiling::SPLIT > 1) cluster_arrive_at_start();
  auto* stages = reinterpret_cast<typename Kernel::Stage*>(shared);
  Kernel{{}, static_cast<const u16*>(x), static_cast<const u16*>(w), stages, block}.run(prologue, epilogue);
}
