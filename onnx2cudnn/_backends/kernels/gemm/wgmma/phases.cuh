// A transposed convolution is one ordinary convolution for each phase of its stride. Along an axis
// with a stride of 2, a filter of 4 and 1 cut from the result's start:
//
//    inputs          a       b       c
//    phase 0       . 1     3 1     3 1          The numbers are the filter's taps that meet an input
//    phase 1         2 0     2 0     2 .        and its neighbour. Phase 1 looks one input further.
//    results        0 1     0 1     0 1
//
// The phases take the place of a convolution's GROUPS. Where the stride does not divide the filter,
// some lack a tap. It is skipped, since a weight of zero would make NaN of an infinite input.

template <int STRIDE, int FILTER, int CUT>
struct PhaseAxis {
  static constexpr int TAPS = ceil_div(FILTER, STRIDE);
  u32 phase;

  // How many inputs its windows lie beyond those of phase 0.
  int shift() const { return (phase + CUT % STRIDE) / STRIDE; }
  int in_filter(u32 tap) const { return (phase + CUT) % STRIDE + (TAPS - 1 - tap) * STRIDE; }
  bool has(u32 tap) const { return FILTER % STRIDE == 0 || tap > 0 || in_filter(0) < FILTER; }
};

template <class P>
struct Phase {
  static constexpr int LINE = P::OUT_WIDTH * P::PHASES_ACROSS;  // of the whole result, in pixels
  static constexpr int PLANE = P::OUT_HEIGHT * P::PHASES_DOWN * LINE;
  PhaseAxis<P::PHASES_DEEP, P::FILTER_DEEP, P::CUT_DEEP> deep;
  PhaseAxis<P::PHASES_DOWN, P::FILTER_DOWN, P::CUT_DOWN> down;
  PhaseAxis<P::PHASES_ACROSS, P::FILTER_ACROSS, P::CUT_ACROSS> across;

  explicit Phase(u32 group)
      : deep{group / (P::PHASES_DOWN * P::PHASES_ACROSS) % P::PHASES_DEEP},
        down{group / P::PHASES_ACROSS % P::PHASES_DOWN}, across{group % P::PHASES_ACROSS} {}

  // Where one of its results lies among all the phases'.
  int pixel(int x = 0, int y = 0, int plane = 0) const {
    return (plane * P::PHASES_DEEP + deep.phase) * PLANE + (y * P::PHASES_DOWN + down.phase) * LINE +
           x * P::PHASES_ACROSS + across.phase;
  }

  bool has(u32 tap) const {
    return across.has(tap % P::TAPS_ACROSS) && down.has(tap / P::TAPS_ACROSS % P::TAPS_DOWN) &&
           deep.has(tap / (P::TAPS_ACROSS * P::TAPS_DOWN));
  }

  // Where one of its taps lies among the filter's. One that it lacks lies outside, and costs TMA no read.
  int in_filter(u32 tap) const {
    if constexpr (!P::IS_TRANSPOSED) return tap;
    const int x = across.in_filter(tap % P::TAPS_ACROSS), y = down.in_filter(tap / P::TAPS_ACROSS % P::TAPS_DOWN);
    const int z = has(tap) ? deep.in_filter(tap / (P::TAPS_ACROSS * P::TAPS_DOWN)) : P::FILTER_DEEP;
    return (z * P::FILTER_DOWN + y) * P::FILTER_ACROSS + x;
  }
};
