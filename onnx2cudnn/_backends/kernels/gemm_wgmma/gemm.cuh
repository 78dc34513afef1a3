// A persistent, warp-specialised GEMM on wgmma and TMA. A convolution is an implicit GEMM, whose
// windows TMA gathers. `Problem` is that of gemm_mma/gemm.cuh. It counts terms of 8 bits in pairs.
//
//                                COLUMNS
//                              +---------+
//                              | weights | DEPTH
//                     DEPTH    +---------+
//                  +--------+  +---------+
//                  |        |  | slab 0  |  warpgroup 0     A slab is the 64 rows of one wgmma.
//                  |        |  | slab 1  |                  Each warp holds 16 of them.
//             ROWS | inputs |  +---------+
//                  |        |  | slab 0  |  warpgroup 1
//                  |        |  | slab 1  |
//                  +--------+  +---------+
//
// A block stays on its multiprocessor and walks over such tiles, each in STEPS of DEPTH along K.
//
//   producers   One warp streams inputs into a ring of STAGES, and another weights, unless all of
//               those stay RESIDENT.
//   CONSUMERS   Each has WARPGROUPS. They take turns at the tiles, so that one runs its epilogue
//               while the next multiplies.
//   cluster     Its blocks either MULTICAST weights to each other, or SPLIT the K of one tile.

// T is the type that results are stored in.
template <class Problem, class Tiling, class T>
struct Gemm : Tiling {
  using P = Problem;
  using Tiling::COLUMNS, Tiling::DEPTH, Tiling::WARPGROUPS, Tiling::SLABS, Tiling::CONSUMERS;
  using Tiling::STAGES, Tiling::RESIDENT, Tiling::MULTICAST, Tiling::SPLIT, Tiling::CLUSTERS;
  using Tiling::BOX, Tiling::BUFFERS, Tiling::RESIDUAL, Tiling::RESULT_BYTES;
  using Sum = typename Tiling::Sum;

  static constexpr int ROWS = WARPGROUPS * SLABS * 64;
  static constexpr int WARPS_PER_CONSUMER = WARPGROUPS * 4, WARPS = CONSUMERS * WARPS_PER_CONSUMER;
  static constexpr int STEPS_PER_TAP = ceil_div(P::CHANNELS, DEPTH);
  static constexpr int STEPS = P::K / P::CHANNELS * STEPS_PER_TAP / SPLIT;
  static constexpr int TILES_DOWN = ceil_div(P::M, ROWS * MULTICAST);
  static constexpr int TILES_ACROSS = ceil_div(P::N, COLUMNS), TILES = TILES_DOWN * TILES_ACROSS;

  // Of each slab, a thread holds rows `lane / 4` and 8 below it, and two columns of every eight.
  static constexpr int SUMS = COLUMNS / 2;
  using Sums = Sum[SLABS][SUMS];

  // A warp's results leave through its own BUFFERS, each a box of 16 rows by BOX columns.
  static constexpr int BOXES = ceil_div(COLUMNS, BOX), OWNERS = ceil_div(WARPS, SPLIT);
  // Codes are small enough for two SETS, so that a residual can arrive a whole tile early.
  static constexpr int SETS = RESIDUAL && RESULT_BYTES == 1 ? 2 : 1;
  static constexpr int INPUT_BYTES = ROWS * DEPTH * 2, WEIGHT_BYTES = COLUMNS * DEPTH * 2;
  static constexpr int BOX_BYTES = 16 * BOX * RESULT_BYTES, PARTIAL_BYTES = SLABS * SUMS * 32 * 4;

  // Offsets in shared memory: | inputs | weights | results | partial sums | barriers |
  static constexpr int WEIGHTS = STAGES * INPUT_BYTES;
  static constexpr int RESULTS = WEIGHTS + (RESIDENT ? STEPS : STAGES) * WEIGHT_BYTES;
  static constexpr int PARTIALS = RESULTS + OWNERS * SETS * BUFFERS * BOX_BYTES;
  static constexpr int BARRIERS = PARTIALS + OWNERS * (SPLIT - 1) * PARTIAL_BYTES;
  static constexpr int BARRIER_COUNT = 2 * STAGES + 1 + CONSUMERS + 2 * WARPS;
  static_assert(BARRIERS + 8 * BARRIER_COUNT <= Tiling::SHARED_BYTES && WEIGHT_BYTES % 1024 == 0);

  char* const shared;
  const int backwards;
  const u32 base = shared_address(shared);

  const Barrier full{base + BARRIERS};                   // a stage has been loaded
  const Barrier empty = full[STAGES];                    // a stage has been multiplied
  const Barrier weights_loaded = empty[STAGES];          // the resident weights are in
  const Barrier turn = weights_loaded[1];                // a consumer may multiply
  const Barrier residual_loaded = turn[CONSUMERS];       // a warp's residual is in
  const Barrier partials_sent = residual_loaded[WARPS];  // a warp's partial sums are in

  const int rank = blockIdx.x % (MULTICAST * SPLIT), first_tile = blockIdx.x / (MULTICAST * SPLIT);
  const int first_step = SPLIT > 1 ? rank * STEPS : 0;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  // `bias(n)` gives the first sums of channels n and n + 1. `epilogue(m, n, sums, residual)` makes
  // two such sums into results.
  template <class Bias, class Epilogue>
  void run(const TensorMap& inputs, const TensorMap& weights, const TensorMap& results,
           const TensorMap& residual, Bias bias, Epilogue epilogue) const {
    start_barriers();
    if (warp >= WARPS) {
      if constexpr (Tiling::REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
      if (warp == WARPS && elected()) produce_inputs(inputs);
      if (warp == WARPS + 1 && elected()) produce_weights(weights);
    } else {
      if constexpr (Tiling::REGISTERS > 0)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Tiling::REGISTERS));
      consume(results, residual, bias, epilogue);
    }
    // A block must outlive the signals that its neighbour sends it.
    if constexpr (MULTICAST > 1) meet_cluster();
  }

  void start_barriers() const {
    if (const int i = threadIdx.x; i < BARRIER_COUNT) {
      const bool is_turn = i > 2 * STAGES && i <= 2 * STAGES + CONSUMERS;
      full[i].start(i < STAGES       ? (RESIDENT ? 1 : 2)
                    : i < 2 * STAGES ? WARPS_PER_CONSUMER * MULTICAST
                    : is_turn        ? WARPS_PER_CONSUMER
                                     : 1);
    }
    publish_barriers<MULTICAST * SPLIT>();
  }

  int row_of(u32 tile) const {
    const int down = backwards ? TILES_DOWN - 1 - tile / TILES_ACROSS : tile / TILES_ACROSS;
    return (down * MULTICAST + rank % MULTICAST) * ROWS;
  }

  // A block keeps its column where the clusters divide evenly among the columns.
  int column_of(u32 tile) const {
    return (CLUSTERS % TILES_ACROSS ? tile : first_tile) % TILES_ACROSS * COLUMNS;
  }

  // TMA's coordinate for a column of the results.
  static int word_of(int column) { return RESULT_BYTES == 1 ? column / 2 : column; }

  // ---- Producers ----

  // Weights do not depend on the kernel before this one, so they load while it still runs.
  void produce_weights(const TensorMap& weights) const {
    if (RESIDENT) weights_loaded.arrive_expecting(STEPS * WEIGHT_BYTES);
    Ring<STAGES> ring;
    for (int tile = first_tile; tile < (RESIDENT ? first_tile + 1 : TILES); tile += CLUSTERS) {
      NO_UNROLL for (u32 i = 0, step = first_step; i < STEPS; ++i, ++step, ring.advance()) {
        if (!RESIDENT) {
          empty[ring.slot].wait(ring.parity ^ 1);
          full[ring.slot].arrive_expecting(WEIGHT_BYTES);
        }
        const int own_column = rank % MULTICAST * (COLUMNS / MULTICAST);
        const u32 stage = base + WEIGHTS + (RESIDENT ? i : ring.slot) * WEIGHT_BYTES;
        tma_load<MULTICAST>(stage + own_column * DEPTH * 2, weights,
                            RESIDENT ? weights_loaded : full[ring.slot],
                            step % STEPS_PER_TAP * DEPTH, step / STEPS_PER_TAP,
                            column_of(tile) + own_column);
      }
    }
  }

  void produce_inputs(const TensorMap& inputs) const {
    inputs.prefetch();
    await_predecessor();
    Ring<STAGES> ring;
    for (int tile = first_tile; tile < TILES; tile += CLUSTERS) {
      const u32 m = row_of(tile);
      const int left = m % P::OUT_WIDTH * P::STRIDE_ACROSS - P::PAD_LEFT;
      const int top = m / P::OUT_WIDTH % P::OUT_HEIGHT * P::STRIDE_DOWN - P::PAD_TOP;

      NO_UNROLL for (u32 i = 0, step = first_step; i < STEPS; ++i, ++step, ring.advance()) {
        const u32 stage = base + ring.slot * INPUT_BYTES;
        const u32 tap = step / STEPS_PER_TAP, channel = step % STEPS_PER_TAP * DEPTH;
        empty[ring.slot].wait(ring.parity ^ 1);
        full[ring.slot].arrive_expecting(INPUT_BYTES);
        if constexpr (Tiling::IM2COL)
          tma_load_im2col(stage, inputs, full[ring.slot], channel, left, top,
                          m / (P::OUT_WIDTH * P::OUT_HEIGHT),
                          tap % P::TAPS_ACROSS * P::DILATION_ACROSS,
                          tap / P::TAPS_ACROSS * P::DILATION_DOWN);
        else
          tma_load(stage, inputs, full[ring.slot], channel, m);
      }
    }
  }

  // ---- Consumers ----

  // `count` numbers the block's tiles. `top` and `left` place this warp's 16 rows of slab 0.
  template <class Bias, class Epilogue>
  void consume(const TensorMap& results, const TensorMap& residual, Bias bias,
               Epilogue epilogue) const {
    auto buffers_of = [&](u32 count) {
      return base + RESULTS + (warp / SPLIT * SETS + count / CONSUMERS % SETS) * BUFFERS * BOX_BYTES;
    };
    auto top_of = [&](int tile) { return row_of(tile) + warp / 4 % WARPGROUPS * SLABS * 64 + warp % 4 * 16; };
    const bool owns = SPLIT == 1 || warp % SPLIT == rank;
    if (warp == 0 && lane == 0) results.prefetch(), residual.prefetch();

    Ring<BUFFERS> buffer;
    for (int count = warp / WARPS_PER_CONSUMER, tile = first_tile + count * CLUSTERS; tile < TILES;
         count += CONSUMERS, tile += CONSUMERS * CLUSTERS) {
      const int top = top_of(tile), left = column_of(tile);
      const u32 buffers = buffers_of(count);
      // The first of this thread's two channels among the eight from `column` on, kept in bounds.
      auto channel = [&](int column) {
        const int n = left + column + lane % 4 * 2;
        return P::N % COLUMNS ? min(n, P::N - 2) : n;
      };

      Sums sums;
      start_from_bias(sums, channel, bias);
      if (count < CONSUMERS) await_predecessor();
      if (RESIDUAL && (SETS == 1 || count < CONSUMERS) && owns && elected())
        fetch_residual(residual, buffers, top, left);
      __syncwarp();

      mainloop(sums, count);
      if constexpr (SPLIT > 1) reduce_split_k(sums, warp % SPLIT);
      if (!owns) return;

      if (RESIDUAL) residual_loaded[warp].wait(count / CONSUMERS % 2);
      if (const int next = tile + CONSUMERS * CLUSTERS; SETS > 1 && next < TILES) {
        __syncwarp();
        if (elected()) fetch_residual(residual, buffers_of(count + CONSUMERS), top_of(next), column_of(next));
        __syncwarp();
      }
      EACH(box, BOXES) EACH(slab, SLABS) {
        const u32 slot = BOXES * SLABS % BUFFERS ? buffer.slot : (box * SLABS + slab) % BUFFERS;
        const u32 staged = buffers + slot * BOX_BYTES;
        if constexpr (RESULT_BYTES == 0) {
          store_results(sums[slab], box, top + slab * 64, left, epilogue);
          continue;
        } else if constexpr (RESULT_BYTES == 1) {
          stage_codes(staged, sums[slab], box, top + slab * 64, channel, epilogue);
        } else {
          stage_results(staged, sums[slab], box, slab, top, channel, epilogue);
        }
        if (elected()) tma_store(staged, results, word_of(left + box * BOX), top + slab * 64);
        buffer.advance();
      }
    }
    tma_store_wait<0>();
  }

  template <class Channel, class Bias>
  void start_from_bias(Sums& sums, Channel& channel, Bias& bias) const {
    EACH(octet, COLUMNS / 8) {
      const float2 first = first_step == 0 ? bias(channel(octet * 8)) : float2{};
      EACH(slab, SLABS) EACH(i, 4) sums[slab][octet * 4 + i] = i % 2 ? first.y : first.x;
    }
  }

  // The residual arrives in the buffers that the results leave from.
  void fetch_residual(const TensorMap& residual, u32 buffers, int top, int left) const {
    tma_store_wait<0>();
    residual_loaded[warp].arrive_expecting(BUFFERS * BOX_BYTES);
    EACH(i, BUFFERS)
      tma_load(buffers + i * BOX_BYTES, residual, residual_loaded[warp],
               word_of(left + i / SLABS * BOX), top + i % SLABS * 64);
  }

  void mainloop(Sums& sums, int count) const {
    const int consumer = warp / WARPS_PER_CONSUMER;
    // Taking turns also keeps a consumer from mistaking an earlier lap of the ring for its own.
    if (CONSUMERS > 1) turn[consumer].wait(count / CONSUMERS % 2 ^ (consumer == 0));
    if (RESIDENT) weights_loaded.wait(0);

    constexpr int PITCH = DEPTH * 2, SLAB_BYTES = 64 * PITCH;
    const u64 inputs = matrix_descriptor<PITCH>(base + warp / 4 % WARPGROUPS * SLABS * SLAB_BYTES);
    const u64 weights = matrix_descriptor<PITCH>(base + WEIGHTS);
    Ring<STAGES> ring(count * STEPS);
    u32 previous = 0;

    // One step's wgmmas stay in flight while the stage of the step before is released.
    EACH(slab, SLABS) pin(sums[slab]);
    NO_UNROLL for (int step = 0; step < STEPS; ++step, previous = ring.slot, ring.advance()) {
      full[ring.slot].wait(ring.parity);
      wgmma_fence();
      EACH(slice, DEPTH / 16) EACH(slab, SLABS)
        Tiling::multiply_add(
            sums[slab], inputs + (ring.slot * INPUT_BYTES + slab * SLAB_BYTES) / 16 + slice * 2,
            weights + (RESIDENT ? step : ring.slot) * (WEIGHT_BYTES / 16) + slice * 2);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
    }

    if (CONSUMERS > 1 && lane == 0) turn[(consumer + 1) % CONSUMERS].arrive();
    wgmma_wait<0>();
    EACH(slab, SLABS) pin(sums[slab]);
    release(previous);
  }

  // Hands a stage back to the producers of every block that writes to it.
  void release(u32 slot) const {
    if constexpr (MULTICAST > 1) {
      if (lane < MULTICAST) empty[slot].arrive_in(lane);
    } else {
      if (lane == 0) empty[slot].arrive();
    }
  }

  // Each warp's rows are finished by one block of the cluster, and the others send it their sums.
  void reduce_split_k(Sums& sums, int owner) const {
    const u32 first = PARTIALS + warp / SPLIT * (SPLIT - 1) * PARTIAL_BYTES + lane * 16;
    constexpr int QUAD_BYTES = 32 * 16;  // four sums from each lane
    if (rank != owner) {
      EACH(slab, SLABS) EACH(quad, SUMS / 4)
        send(&sums[slab][quad * 4],
             base + first + (rank - (rank > owner)) * PARTIAL_BYTES +
                 (slab * SUMS / 4 + quad) * QUAD_BYTES,
             partials_sent[warp], owner);
      return;
    }

    if (lane == 0) partials_sent[warp].arrive_expecting((SPLIT - 1) * PARTIAL_BYTES);
    partials_sent[warp].wait(0);
    EACH(sender, SPLIT - 1) EACH(slab, SLABS) EACH(quad, SUMS / 4) {
      const char* sent =
          shared + first + sender * PARTIAL_BYTES + (slab * SUMS / 4 + quad) * QUAD_BYTES;
      Sum partial[4];
      load(partial, reinterpret_cast<const Sum*>(sent));
      EACH(i, 4) sums[slab][quad * 4 + i] += partial[i];
    }
  }

  // Runs the epilogue on one box, in pieces of 16 columns, and leaves it at `staged` for TMA.
  template <class Channel, class Epilogue>
  void stage_results(u32 staged, const Sum (&sums)[SUMS], int box, int slab, int top,
                     Channel& channel, Epilogue& epilogue) const {
    auto address = [&](int piece) { return staged + fragment_row<BOX * 2>(piece); };
    auto exists = [&](int piece) { return box * BOX + piece * 16 < COLUMNS; };

    u32 pairs[BOX / 16][4] = {};
    EACH(piece, BOX / 16)
      if (RESIDUAL && exists(piece)) load_fragments(pairs[piece], address(piece));

    EACH(piece, BOX / 16) if (exists(piece)) EACH(i, 4) {
      const int column = box * BOX + piece * 16 + i / 2 * 8;
      const int m = top + slab * 64 + i % 2 * 8 + lane / 4;
      const Sum both[2] = {sums[column / 2 + i % 2 * 2], sums[column / 2 + i % 2 * 2 + 1]};
      const float added[2] = {T::from_bits(pairs[piece][i]), T::from_bits(pairs[piece][i] >> 16)};
      const float2 result = epilogue(min(m, P::M - 1), channel(column), both, added);
      pairs[piece][i] = pack(T(), result.x, result.y);
    }

    if (!RESIDUAL) {
      tma_store_wait<BUFFERS - 1>();
      __syncwarp();
    }
    EACH(piece, BOX / 16) if (exists(piece)) store_fragments(pairs[piece], address(piece));
    publish_to_tma();
  }

  // The same for results of one byte, which are too narrow for ldmatrix and stmatrix.
  template <class Channel, class Epilogue>
  void stage_codes(u32 staged, const Sum (&sums)[SUMS], int box, int top, Channel& channel,
                   Epilogue& epilogue) const {
    if (!RESIDUAL) {
      tma_store_wait<BUFFERS - 1>();
      __syncwarp();
    }
    char* const own = shared + (staged - base) + lane % 4 * 2;
    EACH(piece, BOX / 16) if (box * BOX + piece * 16 < COLUMNS) {
      Vector<T, 2>* places[4];
      Vector<T, 2> pairs[4] = {};
      EACH(i, 4) {
        const u32 offset = swizzled<BOX>(lane / 4 * BOX + piece * 16) + i % 2 * 8 * BOX + i / 2 * 8;
        places[i] = reinterpret_cast<Vector<T, 2>*>(own + offset);
        if (RESIDUAL) pairs[i] = *places[i];
      }
      EACH(i, 4) {
        const int column = box * BOX + piece * 16 + i / 2 * 8;
        const Sum both[2] = {sums[column / 2 + i % 2 * 2], sums[column / 2 + i % 2 * 2 + 1]};
        pairs[i] = epilogue(min(top + i % 2 * 8 + lane / 4, P::M - 1), channel(column), both, pairs[i]);
      }
      EACH(i, 4) *places[i] = pairs[i];
    }
    publish_to_tma();
  }

  // Where TMA cannot store the results, the epilogue does.
  template <class Epilogue>
  void store_results(const Sum (&sums)[SUMS], int box, int top, int left, Epilogue& epilogue) const {
    EACH(octet, BOX / 8) if (const int column = box * BOX + octet * 8; column < COLUMNS) EACH(half, 2) {
      const int m = top + half * 8 + lane / 4, n = left + column + lane % 4 * 2;
      const Sum both[2] = {sums[column / 2 + half * 2], sums[column / 2 + half * 2 + 1]};
      if (m < P::M && n < P::N) epilogue(m, n, both, 0);
    }
  }
};
