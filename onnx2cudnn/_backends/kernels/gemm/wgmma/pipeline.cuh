// The ring of STAGES in shared memory between the producers and the consumers, and its mbarriers.
// A stage holds one K tile of inputs and of weights. RESIDENT weights are instead loaded once, and stay.

template <class C>
struct Pipeline {
  using State = PipelineState<C::STAGES>;

  static constexpr int INPUT_BYTES = ceil_div(C::Pixels::LOADED_BYTES, 1024) * 1024;
  static constexpr int TAP_BYTES = C::TILE_N * C::TILE_K * 2, WEIGHT_BYTES = C::TAPS * TAP_BYTES;
  static constexpr int WEIGHTS_AT = C::STAGES * INPUT_BYTES;
  static constexpr int SHARED_BYTES = WEIGHTS_AT + (C::RESIDENT ? C::K_TILES : C::STAGES) * WEIGHT_BYTES;
  static constexpr int BARRIERS = 2 * C::STAGES + 1 + C::CONSUMERS;
  static_assert(TAP_BYTES % 1024 == 0);

  const u32 base;
  const Barrier full;                               // a stage has been loaded
  const Barrier empty = full[C::STAGES];            // a stage has been multiplied
  const Barrier weights_loaded = empty[C::STAGES];  // the resident weights are in
  const Barrier turn = weights_loaded[1];           // a consumer may start its main loop

  // How many arrivals barrier `i` expects. Any beyond the pipeline's own expects one.
  static int arrivals(int i) {
    const bool is_turn = i > 2 * C::STAGES && i <= 2 * C::STAGES + C::CONSUMERS;
    return i < C::STAGES       ? (C::RESIDENT ? 1 : 2)
           : i < 2 * C::STAGES ? C::WARPS_PER_CONSUMER * C::MULTICAST
           : is_turn           ? C::WARPS_PER_CONSUMER
                               : 1;
  }

  u32 inputs(u32 stage) const { return base + stage * INPUT_BYTES; }
  u32 weights(u32 stage) const { return base + WEIGHTS_AT + stage * WEIGHT_BYTES; }

  void producer_acquire(const State& state, u32 bytes) const {
    empty[state.stage].wait(state.parity ^ 1);
    full[state.stage].arrive_expect_tx(bytes);
  }

  void consumer_wait(const State& state) const { full[state.stage].wait(state.parity); }

  // Hands a stage back to the producers of every block that writes to it.
  void consumer_release(u32 stage, int lane) const {
    if constexpr (C::MULTICAST > 1) {
      if (lane < C::MULTICAST) empty[stage].arrive_remote(lane);
    } else {
      if (lane == 0) empty[stage].arrive();
    }
  }
};
