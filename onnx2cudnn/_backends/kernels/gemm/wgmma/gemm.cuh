// A persistent, warp-specialised GEMM for Hopper. A convolution runs as an implicit GEMM.
// This file lays out shared memory, gives warps their roles, and joins the parts:
//
//   tile_scheduler.cuh   which tiles a block takes
//   producer.cuh         two warps load inputs and weights with TMA ...
//   pipeline.cuh         ... into a ring of stages ...
//   mainloop.cuh         ... which a consumer multiplies with wgmma
//   split_k.cuh          adds up a cluster's accumulators
//   epilogue.cuh         runs the fused pointwise ops, and stores with TMA
//
// A consumer is WARPGROUPS that share a tile, as in CUTLASS's cooperative schedule. Several CONSUMERS
// take turns, as in its ping-pong schedule: one runs its epilogue while the next runs its main loop.

// T is the type of the output in memory.
template <class Problem, class Tiling, class T>
struct Gemm {
  using C = GemmConfig<Problem, Tiling>;
  using Scheduler = TileScheduler<C>;
  using Pipe = Pipeline<C>;
  using Producer = TmaProducer<C, Scheduler>;
  using Mainloop = WgmmaMainloop<C>;
  // Shared memory: | the pipeline's stages | the epilogue's buffers | split-K's partial sums | barriers |
  using Epilogue = TmaEpilogue<C, T, Pipe::SHARED_BYTES>;
  using Reduction = SplitK<C, Pipe::SHARED_BYTES + Epilogue::SHARED_BYTES>;

  static constexpr int BARRIERS_AT = Pipe::SHARED_BYTES + Epilogue::SHARED_BYTES + Reduction::SHARED_BYTES;
  static constexpr int BARRIERS = Pipe::BARRIERS + Epilogue::BARRIERS + Reduction::BARRIERS;
  static_assert(BARRIERS_AT + 8 * BARRIERS <= Tiling::SHARED_BYTES);

  const typename C::Pixels pixels;
  char* const shared;
  const int backwards;
  const int* const live_rows;
  const Barrier barriers{shared_address(shared) + BARRIERS_AT};
  const Pipe pipeline{shared_address(shared), barriers};
  const Scheduler scheduler{pixels.rows, backwards, live_rows};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  // `bias(product, n)` gives the initial accumulators of channels n and n + 1. `op` is the epilogue's.
  template <class Bias, class Op>
  void run(const TensorMap& inputs, const TensorMap* const (&weights)[C::PRODUCTS], const TensorMap& output,
           const TensorMap& residual, Bias bias, Op op) const {
    if (scheduler.first_index >= scheduler.tiles) return;  // with its whole cluster
    if (const int i = threadIdx.x; i < BARRIERS) barriers[i].init(Pipe::arrivals(i));
    fence_barrier_init<Scheduler::CLUSTER_SIZE>();

    if (warp >= C::WARPS) {
      if constexpr (C::REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
      const Producer producer{pipeline, scheduler, pixels};
      if (warp == C::WARPS && elect_one()) producer.load_inputs(inputs);
      if (warp == C::WARPS + 1 && elect_one()) producer.load_weights(weights);
    } else {
      if constexpr (C::REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::REGISTERS));
      consume(output, residual, bias, op);
    }
    // A block must outlive the signals that its neighbour sends it.
    if constexpr (C::MULTICAST > 1) cluster_sync();
  }

  template <class Bias, class Op>
  void consume(const TensorMap& output, const TensorMap& residual, Bias bias, Op op) const {
    const Mainloop mainloop{pipeline, scheduler.first_k_tile, warp, lane};
    const Epilogue epilogue{pixels, shared, barriers[Pipe::BARRIERS], output, residual, warp, lane};
    const Reduction split_k{shared, barriers[Pipe::BARRIERS + Epilogue::BARRIERS], scheduler.rank, warp, lane};
    const bool owns_rows = split_k.owns_rows();
    if (warp == 0 && lane == 0) epilogue.prefetch_descriptors();

    // `count` numbers the block's tiles, which go to its consumers in turn.
    typename Epilogue::State store_state;
    constexpr int STRIDE = C::CONSUMERS * Scheduler::STRIDE;
    for (int count = warp / C::WARPS_PER_CONSUMER, index = scheduler.first_index + count * Scheduler::STRIDE;
         index < scheduler.tiles; count += C::CONSUMERS, index += STRIDE) {
      const auto tile = epilogue.part_of(scheduler.tile(index), count);

      typename C::Accumulators acc;
      EACH(n8, C::TILE_N / 8) {
        const int product = n8 * 8 / C::OUT_TILE_N, column = n8 * 8 % C::OUT_TILE_N;
        const float2 first = scheduler.first_k_tile == 0 ? bias(product, epilogue.channel(tile, column)) : float2{};
        EACH(mma, C::MMAS_M) EACH(i, 4) acc[mma][n8 * 4 + i] = i % 2 ? first.y : first.x;
      }
      if (count < C::CONSUMERS) await_predecessor();
      if (C::RESIDUAL && (Epilogue::SETS == 1 || count < C::CONSUMERS) && owns_rows && elect_one())
        epilogue.load_residual(tile);
      __syncwarp();

      mainloop.run(acc, count, Phase<Problem>(tile.group));
      if constexpr (C::SPLIT_K > 1) split_k.reduce(acc);
      if (!owns_rows) return;

      if (C::RESIDUAL) epilogue.wait_residual(count);
      if (const int next = index + STRIDE; Epilogue::SETS > 1 && next < scheduler.tiles) {
        __syncwarp();
        if (elect_one()) epilogue.load_residual(epilogue.part_of(scheduler.tile(next), count + C::CONSUMERS));
        __syncwarp();
      }
      epilogue.store(acc, tile, store_state, op);
    }
    epilogue.drain();
  }
};
