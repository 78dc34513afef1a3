// An implicit GEMM on mma.sync, for convolutions that are bound by latency or by memory. A matrix
// multiplication is the case of a 1x1 window over one line of pixels.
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
// It takes STEPS of DEPTH along K, and cp.async loads up to STAGES - 1 of them ahead. With a SPLIT,
// that many blocks of a cluster divide the tile's K, and then its rows for the epilogue.

template <class Problem, class Tiling, class T>
struct Gemm : Tiling {
  using P = Problem;
  using Tiling::ROWS, Tiling::COLUMNS, Tiling::DEPTH, Tiling::SPLIT, Tiling::STEPS, Tiling::STAGES;
  using Tiling::WARPS_DOWN, Tiling::WARPS_ACROSS;

  static constexpr int THREADS = WARPS_DOWN * WARPS_ACROSS * 32;
  static constexpr int WARP_ROWS = ROWS / WARPS_DOWN, WARP_COLUMNS = COLUMNS / WARPS_ACROSS;
  static constexpr int TILES_ACROSS = ceil_div(P::N, COLUMNS);
  static constexpr int BUFFERS = STAGES < STEPS ? STAGES : STEPS;
  static constexpr int OWNED = ROWS / SPLIT;  // the rows whose epilogue this block runs

  // In one round of copies, each thread takes a CHUNK of elements from one row.
  static constexpr int CHUNK = P::CHANNELS % 8 ? 4 : 8, ROWS_AT_ONCE = THREADS / (DEPTH / CHUNK);
  static constexpr int INPUT_ROUNDS = ceil_div(ROWS, ROWS_AT_ONCE);
  static constexpr int WEIGHT_ROUNDS = ceil_div(COLUMNS, ROWS_AT_ONCE);

  // Eight elements of padding keep neighbouring rows in different banks.
  using Stage = T[ROWS + COLUMNS][DEPTH + 8];
  using Partials = float[OWNED][COLUMNS + 8];
  using Accumulators = float[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

  // Where the windows start, for the rows that one thread copies.
  struct Windows {
    int top[INPUT_ROUNDS], left[INPUT_ROUNDS], corner[INPUT_ROUNDS];
  };

  const T* const x;
  const T* const w;
  Stage* const stages;
  const u32 block;

  // Other blocks write their partial sums while this one may still multiply, so with a split those
  // get room of their own.
  Partials* const partials = reinterpret_cast<Partials*>(stages + (SPLIT > 1 ? BUFFERS : 0));
  const int rank = blockIdx.x % SPLIT, tile = block / SPLIT;
  const int first_row = tile / TILES_ACROSS * ROWS, first_column = tile % TILES_ACROSS * COLUMNS;
  const int own_row = threadIdx.x / (DEPTH / CHUNK), own_k = threadIdx.x % (DEPTH / CHUNK) * CHUNK;

  template <class Epilogue>
  void run(Epilogue& epilogue) const {
    Windows windows;
    find_windows(windows);
    fill_pipeline(windows);
    mainloop(windows);

    // Each thread takes vectors of eight adjacent channels through the epilogue.
    constexpr int VECTORS = OWNED * COLUMNS / 8, ROUNDS = ceil_div(VECTORS, THREADS);
    _Pragma("unroll 4") for (int round = 0; round < ROUNDS; ++round) {
      int vector = round * THREADS + threadIdx.x;
      int row = vector / (COLUMNS / 8), column = vector % (COLUMNS / 8) * 8;
      int m = first_row + rank * OWNED + row, n = first_column + column;
      if ((VECTORS % THREADS && vector >= VECTORS) || m >= P::M || n >= P::N) continue;

      float total[8], partial[8];
      load(total, &partials[0][row][column]);
      EACH(other, SPLIT - 1) {
        load(partial, &partials[other + 1][row][column]);
        EACH(i, 8) total[i] += partial[i];
      }
      epilogue(m, n, total);
    }
  }

  void find_windows(Windows& windows) const {
    auto& [top, left, corner] = windows;
    EACH(round, INPUT_ROUNDS) {
      u32 m = min(first_row + round * ROWS_AT_ONCE + own_row, P::M - 1);
      top[round] = int(m / P::OUT_WIDTH % P::OUT_HEIGHT) * P::STRIDE_H - P::PAD_TOP;
      left[round] = int(m % P::OUT_WIDTH) * P::STRIDE_W - P::PAD_LEFT;
      int image = m / (P::OUT_WIDTH * P::OUT_HEIGHT);
      corner[round] = ((image * P::HEIGHT + top[round]) * P::WIDTH + left[round]) * P::PIXEL_STRIDE;
    }
  }

  void fetch_inputs(const Windows& windows, int step) const {
    constexpr bool SEVERAL_TAPS = P::K > P::CHANNELS;
    auto& [top, left, corner] = windows;
    u32 k = (rank * STEPS + step) * DEPTH + own_k, tap = SEVERAL_TAPS ? k / P::CHANNELS : 0;
    int dy = tap / P::TAPS_W * P::DILATION_H;
    int dx = tap % P::TAPS_W * P::DILATION_W;
    int shift = (dy * P::WIDTH + dx) * P::PIXEL_STRIDE + k - tap * P::CHANNELS;

    EACH(round, INPUT_ROUNDS) {
      int row = round * ROWS_AT_ONCE + own_row;
      bool inside =
          k < P::K && first_row + row < P::M &&
          (!P::PADDED || (u32(top[round] + dy) < P::HEIGHT && u32(left[round] + dx) < P::WIDTH));
      if (ROWS % ROWS_AT_ONCE == 0 || row < ROWS)
        cp_async<CHUNK * 2, SEVERAL_TAPS>(&stages[step % BUFFERS][row][own_k],
                                            x + (inside ? corner[round] + shift : 0), inside);
    }
  }

  void fetch_weights(int step) const {
    constexpr bool MANY_TILES = P::M > 1 << 15;
    int k = (rank * STEPS + step) * DEPTH + own_k;
    EACH(round, WEIGHT_ROUNDS) {
      int row = round * ROWS_AT_ONCE + own_row;
      u32 n = first_column + row;
      u32 channel = n % P::INTERLEAVED * (P::N / P::INTERLEAVED) + n / P::INTERLEAVED;
      bool inside = k < P::K && n < P::N;
      if (COLUMNS % ROWS_AT_ONCE == 0 || row < COLUMNS)
        cp_async<CHUNK * 2, MANY_TILES>(&stages[step % BUFFERS][ROWS + row][own_k],
                                          w + (inside ? channel * P::K + k : 0), inside);
    }
  }

  // Weights do not depend on the kernel before this one, so they load while it still runs.
  void fill_pipeline(const Windows& windows) const {
    EACH(step, STAGES - 1) if (step < STEPS) fetch_weights(step);
    await_predecessor();
    EACH(step, STAGES - 1) {
      if (step < STEPS) fetch_inputs(windows, step);
      cp_async_commit();
    }
  }

  // Leaves the accumulators in `partials`.
  void mainloop(const Windows& windows) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp / WARPS_ACROSS * WARP_ROWS;
    const int warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;

    Accumulators acc = {};
    NO_UNROLL for (int step = 0; step < STEPS; ++step) {
      cp_async_wait_and_sync<STAGES - 2>();
      if (int ahead = step + STAGES - 1; ahead < STEPS) {
        fetch_weights(ahead);
        fetch_inputs(windows, ahead);
      }
      cp_async_commit();

      const auto stage = stages[step % BUFFERS];
      EACH(slice, DEPTH / 16) {
        u32 inputs[WARP_ROWS / 16][4], weights[WARP_COLUMNS / 16][4];
        EACH(i, WARP_ROWS / 16) {
          int row = warp_row + i * 16 + lane % 16;
          ldmatrix<false>(inputs[i], &stage[row][slice * 16 + lane / 16 * 8]);
        }
        EACH(j, WARP_COLUMNS / 16) {
          int row = ROWS + warp_column + j * 16 + lane / 16 * 8 + lane % 8;
          ldmatrix<false>(weights[j], &stage[row][slice * 16 + lane / 8 % 2 * 8]);
        }
        EACH(i, WARP_ROWS / 16) EACH(j, WARP_COLUMNS / 8)
          mma_sync(T(), acc[i][j], inputs[i], weights[j / 2][j % 2 * 2],
                       weights[j / 2][j % 2 * 2 + 1]);
      }
    }
    exchange(acc, warp_row, warp_column, lane);
  }

  // Writes the accumulators to the shared memory of the block that owns their row.
  void exchange(const Accumulators& acc, int warp_row, int warp_column, int lane) const {
    if constexpr (SPLIT > 1) asm volatile("barrier.cluster.wait.aligned;");
    else __syncthreads();

    EACH(i, WARP_ROWS / 16) EACH(half, 2) EACH(j, WARP_COLUMNS / 8) {
      int row = warp_row + i * 16 + half * 8 + lane / 4;
      float* slot = &partials[rank][row % OWNED][warp_column + j * 8 + lane % 4 * 2];
      float low = acc[i][j][half * 2], high = acc[i][j][half * 2 + 1];
      if constexpr (SPLIT > 1) {
        u32 remote;
        asm("mapa.shared::cluster.u32 %0, %1, %2;"
            : "=r"(remote) : "r"(shared_address(slot)), "r"(row / OWNED));
        if (first_row + row < P::M)
          asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};"
                       ::"r"(remote), "f"(low), "f"(high) : "memory");
      } else {
        *reinterpret_cast<float2*>(slot) = {low, high};
      }
    }

    if constexpr (SPLIT > 1)
      asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    else __syncthreads();
  }
};

// Calls `epilogue(m, n, acc)` for eight channels from n on. This awaits the kernel ahead.
template <class Tiling, class Problem, class T, class Epilogue>
void gemm(Problem, const T* x, const T* w, u32 block, Epilogue epilogue) {
  using Kernel = Gemm<Problem, Tiling, T>;
  extern __shared__ __align__(16) char shared[];
  // `exchange` waits for this, since a block must have started before another writes to it.
  if constexpr (Tiling::SPLIT > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  Kernel{{}, x, w, reinterpret_cast<typename Kernel::Stage*>(shared), block}.run(epilogue);
}
