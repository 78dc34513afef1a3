// The consumers' main loop, which accumulates one tile's K tiles from the pipeline with wgmma.

template <class C>
struct WgmmaMainloop {
  using Pipe = Pipeline<C>;
  using Pixels = typename C::Pixels;

  const Pipe& pipeline;
  const int first_k_tile, warp, lane;

  // `count` is how many tiles this block has started before this one.
  void run(typename C::Accumulators& acc, int count, Phase<typename C::P> phase) const {
    const int consumer = warp / C::WARPS_PER_CONSUMER;
    // Taking turns also keeps a consumer from mistaking an earlier lap of the ring for its own.
    if (C::CONSUMERS > 1) pipeline.turn[consumer].wait(count / C::CONSUMERS % 2 ^ (consumer == 0));
    if (C::RESIDENT) pipeline.weights_loaded.wait(0);

    constexpr int PITCH = C::TILE_K * 2, MMA_BYTES = 8 * Pixels::OCTET_BYTES;
    const u64 inputs = matrix_descriptor<PITCH, Pixels::OCTET_BYTES>(pipeline.inputs(0) + warp / 4 % C::WARPGROUPS * C::MMAS_M * MMA_BYTES);
    const u64 weights = matrix_descriptor<PITCH>(pipeline.weights(0));
    typename Pipe::State state(count * C::K_TILES);
    u32 previous = 0;

    // One K tile's wgmmas stay in flight while the stage of the one before is released.
    EACH(mma, C::MMAS_M) fence_operands(acc[mma]);
    NO_UNROLL for (int k_tile = 0; k_tile < C::K_TILES; ++k_tile, previous = state.stage, state.advance()) {
      pipeline.consumer_wait(state);
      wgmma_fence();
      const u64 a = inputs + state.stage * (Pipe::INPUT_BYTES / 16);
      const u64 b = weights + (C::RESIDENT ? k_tile : state.stage) * (Pipe::WEIGHT_BYTES / 16);
      EACH(tap, C::TAPS) if (phase.has((first_k_tile + k_tile) / C::K_TILES_PER_TAP * C::TAPS + tap))
        EACH(k16, C::K_STEPS) EACH(mma, C::MMAS_M)
          C::wgmma(acc[mma], advanced(a, Pixels::tap_offset(tap) + mma * MMA_BYTES + k16 * 32),
                   advanced(b, tap * Pipe::TAP_BYTES + k16 * 32));
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) pipeline.consumer_release(previous, lane);
    }

    if (C::CONSUMERS > 1 && lane == 0) pipeline.turn[(consumer + 1) % C::CONSUMERS].arrive();
    wgmma_wait<0>();
    EACH(mma, C::MMAS_M) fence_operands(acc[mma]);
    pipeline.consumer_release(previous, lane);
  }
};
