// A persistent, warp-specialised GEMM on wgmma and TMA. A convolution is an implicit GEMM, whose
// windows TMA gathers as rows.cuh says. `Problem` is that of gemm_mma/gemm.cuh, for each of its
// GROUPS or phases. It counts terms in 16-bit words: a pair of 8 bits is one, and a float is two.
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
//
// Two PRODUCTS of one input, of which one gates the other, each take half of a tile's COLUMNS. A
// thread then holds both sums of each of its results, and neither product is ever stored.

// T is the type that results are stored in.
template <class Problem, class Tiling, class T>
struct Gemm : Tiling {
  using P = Problem;
  using R = Rows<Problem, Tiling>;
  using Tiling::COLUMNS, Tiling::DEPTH, Tiling::WARPGROUPS, Tiling::SLABS, Tiling::CONSUMERS;
  using Tiling::STAGES, Tiling::RESIDENT, Tiling::MULTICAST, Tiling::SPLIT, Tiling::CLUSTERS;
  using Tiling::BOX, Tiling::BUFFERS, Tiling::RESIDUAL, Tiling::RESULT_BYTES, Tiling::BAND, Tiling::PRODUCTS;
  using Sum = typename Tiling::Sum;

  static constexpr int ROWS = R::PER_TILE, TAPS = R::TAPS;
  static constexpr int N = P::N / PRODUCTS, WIDTH = COLUMNS / PRODUCTS;  // of all results, and a tile's
  static constexpr int WARPS_PER_CONSUMER = WARPGROUPS * 4, WARPS = CONSUMERS * WARPS_PER_CONSUMER;
  static constexpr int STEPS_PER_TAP = ceil_div(P::CHANNELS, DEPTH);
  static constexpr int STEPS = P::K / P::CHANNELS / TAPS * STEPS_PER_TAP / SPLIT;
  static constexpr int TILES_DOWN = ceil_div(R::COUNT, ROWS * MULTICAST);
  static constexpr int TILES_IN_A_GROUP = ceil_div(N, WIDTH);
  static constexpr int TILES_ACROSS = P::GROUPS * TILES_IN_A_GROUP, TILES = TILES_DOWN * TILES_ACROSS;

  // Of each slab, a thread holds rows `lane / 4` and 8 below it, and two columns of every eight.
  static constexpr int SUMS = COLUMNS / 2;
  using Sums = Sum[SLABS][SUMS];

  // A warp's results leave through its own BUFFERS, each a box of 16 rows by BOX columns.
  static constexpr int BOXES = ceil_div(WIDTH, BOX), OWNERS = ceil_div(WARPS, SPLIT);
  // Codes are small enough for two SETS, so that a residual can arrive a whole tile early.
  static constexpr int SETS = RESIDUAL && RESULT_BYTES == 1 ? 2 : 1;
  static constexpr int INPUT_BYTES = ceil_div(R::LOADED_BYTES, 1024) * 1024;
  static constexpr int TAP_BYTES = COLUMNS * DEPTH * 2, WEIGHT_BYTES = TAPS * TAP_BYTES;
  static constexpr int BOX_BYTES = 16 * BOX * RESULT_BYTES, PARTIAL_BYTES = SLABS * SUMS * 32 * 4;

  // Offsets in shared memory: | inputs | weights | results | partial sums | barriers |
  static constexpr int WEIGHTS = STAGES * INPUT_BYTES;
  static constexpr int RESULTS = WEIGHTS + (RESIDENT ? STEPS : STAGES) * WEIGHT_BYTES;
  static constexpr int PARTIALS = RESULTS + OWNERS * SETS * BUFFERS * BOX_BYTES;
  static constexpr int BARRIERS = PARTIALS + OWNERS * (SPLIT - 1) * PARTIAL_BYTES;
  static constexpr int BARRIER_COUNT = 2 * STAGES + 1 + CONSUMERS + 2 * WARPS;
  static_assert(BARRIERS + 8 * BARRIER_COUNT <= Tiling::SHARED_BYTES && TAP_BYTES % 1024 == 0);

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

  // `bias(product, n)` gives the first sums of channels n and n + 1. `epilogue(m, n, sums, residual)`
  // makes two such sums of each product into results.
  template <class Bias, class Epilogue>
  void run(const TensorMap& inputs, const TensorMap* const (&weights)[PRODUCTS], const TensorMap& results,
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

  // Tiles are numbered down a BAND of rows, then across, and then band by band.
  static u32 first_of_band(u32 tile) { return tile / (BAND * TILES_ACROSS) * BAND; }
  static u32 band_height(u32 tile) { return TILES_DOWN % BAND ? min(BAND, TILES_DOWN - first_of_band(tile)) : BAND; }

  int row_of(u32 tile) const {
    const int walked = first_of_band(tile) + tile % (BAND * TILES_ACROSS) % band_height(tile);
    const int down = backwards ? TILES_DOWN - 1 - walked : walked;
    return (down * MULTICAST + rank % MULTICAST) * ROWS;
  }

  // A block keeps its column where the clusters divide evenly among the columns.
  u32 across(u32 tile) const {
    if (BAND == 1 && CLUSTERS % TILES_ACROSS == 0) return u32(first_tile) % TILES_ACROSS;
    return tile % (BAND * TILES_ACROSS) / band_height(tile);
  }

  int group_of(u32 tile) const { return P::GROUPS > 1 ? across(tile) / TILES_IN_A_GROUP : 0; }
  static int first_channel(int group) { return P::IS_TRANSPOSED ? 0 : group * N; }
  int column_of(u32 tile) const { return (across(tile) - group_of(tile) * TILES_IN_A_GROUP) * WIDTH; }

  // ---- Producers ----

  // Weights do not depend on the kernel before this one, so they load while it still runs.
  void produce_weights(const TensorMap* const (&weights)[PRODUCTS]) const {
    if (RESIDENT) weights_loaded.arrive_expecting(STEPS * WEIGHT_BYTES);
    Ring<STAGES> ring;
    for (int tile = first_tile; tile < (RESIDENT ? first_tile + 1 : TILES); tile += CLUSTERS) {
      NO_UNROLL for (u32 i = 0, step = first_step; i < STEPS; ++i, ++step, ring.advance()) {
        if (!RESIDENT) {
          empty[ring.slot].wait(ring.parity ^ 1);
          full[ring.slot].arrive_expecting(WEIGHT_BYTES);
        }
        const int own_column = rank % MULTICAST * (WIDTH / MULTICAST);
        const u32 stage = base + WEIGHTS + (RESIDENT ? i : ring.slot) * WEIGHT_BYTES;
        EACH(tap, TAPS) EACH(product, PRODUCTS)
          tma_load<MULTICAST>(stage + tap * TAP_BYTES + (product * WIDTH + own_column) * DEPTH * 2,
                              *weights[product], RESIDENT ? weights_loaded : full[ring.slot],
                              R::channel_of(step % STEPS_PER_TAP),
                              Phase<P>(group_of(tile)).in_filter(step / STEPS_PER_TAP * TAPS + tap),
                              first_channel(group_of(tile)) + column_of(tile) + own_column);
      }
    }
  }

  void produce_inputs(const TensorMap& inputs) const {
    inputs.prefetch();
    await_predecessor();
    Ring<STAGES> ring;
    for (int tile = first_tile; tile < TILES; tile += CLUSTERS) {
      NO_UNROLL for (u32 i = 0, step = first_step; i < STEPS; ++i, ++step, ring.advance()) {
        empty[ring.slot].wait(ring.parity ^ 1);
        full[ring.slot].arrive_expecting(R::LOADED_BYTES);
        R::load_inputs(base + ring.slot * INPUT_BYTES, inputs, full[ring.slot], row_of(tile),
                       group_of(tile), step / STEPS_PER_TAP * TAPS, R::channel_of(step % STEPS_PER_TAP));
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
      const int top = top_of(tile), left = column_of(tile), group = group_of(tile);
      const u32 buffers = buffers_of(count);
      // The first of this thread's two channels among the eight from `column` on, kept in bounds.
      auto channel = [&](int column) {
        const int n = left + column + lane % 4 * 2;
        return first_channel(group) + (N % WIDTH ? min(n, N - 2) : n);
      };
      auto at_row = [&](int row, auto&&... others) { return epilogue(R::result_of(row, group), others...); };

      Sums sums;
      start_from_bias(sums, channel, bias);
      if (count < CONSUMERS) await_predecessor();
      if (RESIDUAL && (SETS == 1 || count < CONSUMERS) && owns && elected())
        fetch_residual(residual, buffers, top, tile);
      __syncwarp();

      mainloop(sums, count, Phase<P>(group));
      if constexpr (SPLIT > 1) reduce_split_k(sums, warp % SPLIT);
      if (!owns) return;

      if (RESIDUAL) residual_loaded[warp].wait(count / CONSUMERS % 2);
      if (const int next = tile + CONSUMERS * CLUSTERS; SETS > 1 && next < TILES) {
        __syncwarp();
        if (elected()) fetch_residual(residual, buffers_of(count + CONSUMERS), top_of(next), next);
        __syncwarp();
      }
      EACH(box, BOXES) EACH(slab, SLABS) {
        const u32 slot = BOXES * SLABS % BUFFERS ? buffer.slot : (box * SLABS + slab) % BUFFERS;
        const u32 staged = buffers + slot * BOX_BYTES;
        if constexpr (RESULT_BYTES == 0) {
          store_results(sums[slab], box, top + slab * 64, left, epilogue);
          continue;
        } else if constexpr (RESULT_BYTES != 2) {
          stage_pairs(staged, sums[slab], box, top + slab * 64, channel, at_row);
        } else {
          stage_results(staged, sums[slab], box, slab, top, channel, at_row);
        }
        if (elected())
          R::at_box(top + slab * 64, group, left + box * BOX, [&](auto... at) { tma_store(staged, results, at...); });
        buffer.advance();
      }
    }
    tma_store_wait<0>();
  }

  template <class Channel, class Bias>
  void start_from_bias(Sums& sums, Channel& channel, Bias& bias) const {
    EACH(octet, COLUMNS / 8) {
      const float2 first = first_step == 0 ? bias(octet * 8 / WIDTH, channel(octet * 8 % WIDTH)) : float2{};
      EACH(slab, SLABS) EACH(i, 4) sums[slab][octet * 4 + i] = i % 2 ? first.y : first.x;
    }
  }

  // The residual arrives in the buffers that the results leave from.
  void fetch_residual(const TensorMap& residual, u32 buffers, int top, int tile) const {
    tma_store_wait<0>();
    residual_loaded[warp].arrive_expecting(BUFFERS * BOX_BYTES);
    EACH(i, BUFFERS)
      R::at_box(top + i % SLABS * 64, group_of(tile), column_of(tile) + i / SLABS * BOX,
                [&](auto... at) { tma_load(buffers + i * BOX_BYTES, residual, residual_loaded[warp], at...); });
  }

  void mainloop(Sums& sums, int count, Phase<P> phase) const {
    const int consumer = warp / WARPS_PER_CONSUMER;
    // Taking turns also keeps a consumer from mistaking an earlier lap of the ring for its own.
    if (CONSUMERS > 1) turn[consumer].wait(count / CONSUMERS % 2 ^ (consumer == 0));
    if (RESIDENT) weights_loaded.wait(0);

    constexpr int PITCH = DEPTH * 2, SLAB_BYTES = 8 * R::LINE_BYTES;
    const u64 inputs = matrix_descriptor<PITCH, R::LINE_BYTES>(base + warp / 4 % WARPGROUPS * SLABS * SLAB_BYTES);
    const u64 weights = matrix_descriptor<PITCH>(base + WEIGHTS);
    Ring<STAGES> ring(count * STEPS);
    u32 previous = 0;

    // One step's wgmmas stay in flight while the stage of the step before is released.
    EACH(slab, SLABS) pin(sums[slab]);
    NO_UNROLL for (int step = 0; step < STEPS; ++step, previous = ring.slot, ring.advance()) {
      full[ring.slot].wait(ring.parity);
      wgmma_fence();
      const u64 a = inputs + ring.slot * (INPUT_BYTES / 16);
      const u64 b = weights + (RESIDENT ? step : ring.slot) * (WEIGHT_BYTES / 16);
      EACH(tap, TAPS) if (phase.has((first_step + step) / STEPS_PER_TAP * TAPS + tap))
        EACH(slice, DEPTH / 16) EACH(slab, SLABS)
          Tiling::multiply_add(sums[slab], advanced(a, R::tap_offset(tap) + slab * SLAB_BYTES + slice * 32),
                               advanced(b, tap * TAP_BYTES + slice * 32));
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

  // This thread's two sums of each product, among the eight from `column` on, in one of its two rows.
  static Vector<Sum[2], PRODUCTS> pairs_at(const Sum (&sums)[SUMS], int column, int half) {
    Vector<Sum[2], PRODUCTS> pairs;
    EACH(product, PRODUCTS) EACH(i, 2) pairs.lane[product][i] = sums[(product * WIDTH + column) / 2 + half * 2 + i];
    return pairs;
  }

  // Runs the epilogue on one box, in pieces of 16 columns, and leaves it at `staged` for TMA.
  template <class Channel, class Epilogue>
  void stage_results(u32 staged, const Sum (&sums)[SUMS], int box, int slab, int top,
                     Channel& channel, Epilogue& epilogue) const {
    auto address = [&](int piece) { return staged + fragment_row<BOX * 2>(piece); };
    auto exists = [&](int piece) { return box * BOX + piece * 16 < WIDTH; };

    u32 pairs[BOX / 16][4] = {};
    EACH(piece, BOX / 16)
      if (RESIDUAL && exists(piece)) load_fragments(pairs[piece], address(piece));

    EACH(piece, BOX / 16) if (exists(piece)) EACH(i, 4) {
      const int column = box * BOX + piece * 16 + i / 2 * 8;
      const int m = top + slab * 64 + i % 2 * 8 + lane / 4;
      const float added[2] = {T::from_bits(pairs[piece][i]), T::from_bits(pairs[piece][i] >> 16)};
      const float2 result = epilogue(m, channel(column), pairs_at(sums, column, i % 2).lane, added);
      pairs[piece][i] = pack(T(), result.x, result.y);
    }

    if (!RESIDUAL) {
      tma_store_wait<BUFFERS - 1>();
      __syncwarp();
    }
    EACH(piece, BOX / 16) if (exists(piece)) store_fragments(pairs[piece], address(piece));
    publish_to_tma();
  }

  // The same for results of one byte or four, which ldmatrix and stmatrix cannot move.
  template <class Channel, class Epilogue>
  void stage_pairs(u32 staged, const Sum (&sums)[SUMS], int box, int top, Channel& channel,
                   Epilogue& epilogue) const {
    if (!RESIDUAL) {
      tma_store_wait<BUFFERS - 1>();
      __syncwarp();
    }
    constexpr int PITCH = BOX * RESULT_BYTES;
    EACH(piece, BOX / 16) if (box * BOX + piece * 16 < WIDTH) {
      Vector<T, 2>* places[4];
      Vector<T, 2> pairs[4] = {};
      EACH(i, 4) {
        const u32 byte = (piece * 16 + i / 2 * 8 + threadIdx.x % 4 * 2) * RESULT_BYTES;
        const u32 offset = swizzled<PITCH>(lane / 4 * PITCH + byte / 16 * 16) + i % 2 * 8 * PITCH + byte % 16;
        places[i] = reinterpret_cast<Vector<T, 2>*>(shared + (staged - base) + offset);
        if (RESIDUAL) pairs[i] = *places[i];
      }
      EACH(i, 4) {
        const int column = box * BOX + piece * 16 + i / 2 * 8;
        pairs[i] = epilogue(top + i % 2 * 8 + lane / 4, channel(column), pairs_at(sums, column, i % 2).lane, pairs[i]);
      }
      EACH(i, 4) *places[i] = pairs[i];
    }
    publish_to_tma();
  }

  // Where TMA cannot store the results, the epilogue does.
  template <class Epilogue>
  void store_results(const Sum (&sums)[SUMS], int box, int top, int left, Epilogue& epilogue) const {
    EACH(octet, BOX / 8) if (const int column = box * BOX + octet * 8; column < WIDTH) EACH(half, 2) {
      const int m = top + half * 8 + lane / 4, n = left + column + lane % 4 * 2;
      if (m < P::M && n < N) epilogue(m, n, pairs_at(sums, column, half).lane, 0);
    }
  }
};
