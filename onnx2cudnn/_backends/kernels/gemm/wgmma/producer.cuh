// The producers, which fill the pipeline with TMA. One thread loads weights, and another inputs.

template <class C, class Scheduler>
struct TmaProducer {
  using Pipe = Pipeline<C>;
  using Pixels = typename C::Pixels;

  const Pipe& pipeline;
  const Scheduler& scheduler;
  const Pixels& pixels;

  // Weights do not depend on the previous kernel, so they load while it still runs. With MULTICAST,
  // each block loads its share of them for the whole cluster.
  void load_weights(const TensorMap* const (&weights)[C::PRODUCTS]) const {
    if (C::RESIDENT) pipeline.weights_loaded.arrive_expect_tx(C::K_TILES * Pipe::WEIGHT_BYTES);
    typename Pipe::State state;
    const int end = C::RESIDENT ? scheduler.first_index + 1 : scheduler.tiles;
    for (int index = scheduler.first_index; index < end; index += Scheduler::STRIDE) {
      NO_UNROLL for (u32 i = 0, k_tile = scheduler.first_k_tile; i < C::K_TILES; ++i, ++k_tile, state.advance()) {
        if (!C::RESIDENT) pipeline.producer_acquire(state, Pipe::WEIGHT_BYTES);
        const int own_n = scheduler.rank % C::MULTICAST * (C::OUT_TILE_N / C::MULTICAST);
        const u32 stage = pipeline.weights(C::RESIDENT ? i : state.stage);
        EACH(tap, C::TAPS) EACH(product, C::PRODUCTS)
          tma_load<C::MULTICAST>(stage + tap * Pipe::TAP_BYTES + (product * C::OUT_TILE_N + own_n) * C::TILE_K * 2,
                                 *weights[product], C::RESIDENT ? pipeline.weights_loaded : pipeline.full[state.stage],
                                 Pixels::channel_of(k_tile % C::K_TILES_PER_TAP),
                                 Phase<typename C::P>(scheduler.group_of(index)).in_filter(k_tile / C::K_TILES_PER_TAP * C::TAPS + tap),
                                 C::first_channel(scheduler.group_of(index)) + scheduler.n_of(index) + own_n);
      }
    }
  }

  void load_inputs(const TensorMap& inputs) const {
    inputs.prefetch();
    await_predecessor();
    typename Pipe::State state;
    for (int index = scheduler.first_index; index < scheduler.tiles; index += Scheduler::STRIDE) {
      const auto tile = pixels.origin(scheduler.m_of(index), scheduler.group_of(index));
      NO_UNROLL for (u32 i = 0, k_tile = scheduler.first_k_tile; i < C::K_TILES; ++i, ++k_tile, state.advance()) {
        pipeline.producer_acquire(state, Pixels::LOADED_BYTES);
        pixels.load_inputs(pipeline.inputs(state.stage), inputs, pipeline.full[state.stage], tile,
                           k_tile / C::K_TILES_PER_TAP * C::TAPS, Pixels::channel_of(k_tile % C::K_TILES_PER_TAP));
      }
    }
  }
};
