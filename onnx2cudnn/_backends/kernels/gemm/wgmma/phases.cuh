// The sub-pixel decomposition of a transposed convolution: one ordinary convolution for each phase of
// its stride. Along an axis with a stride of 2, a filter of 4 and 1 cropped from the output's start:
//
//    inputs          a       b       c
//    phase 0       . 1     3 1     3 1          The numbers are the filter's taps that meet an input
//    phase 1         2 0     2 0     2 .        and its neighbour. Phase 1 looks one input further.
//    outputs        0 1     0 1     0 1
//
// The phases take the place of a convolution's GROUPS. Where the stride does not divide the filter,
// some lack a tap. It is skipped, since a weight of zero would make NaN of an infinite input.

template <int STRIDE, int FILTER, int CROP>
struct PhaseAxis {
  static constexpr int TAPS = ceil_div(FILTER, STRIDE);
  u32 phase;

  // How many inputs its windows lie beyond those of phase 0.
  int shift() const { return (phase + CROP % STRIDE) / STRIDE; }
  int in_filter(u32 tap) const { return (phase + CROP) % STRIDE + (TAPS - 1 - tap) * STRIDE; }
  bool has(u32 tap) const { return FILTER % STRIDE == 0 || tap > 0 || in_filter(0) < FILTER; }
};

template <class P>
struct Phase {
  PhaseAxis<P::PHASES_D, P::FILTER_D, P::CROP_D> d;
  PhaseAxis<P::PHASES_H, P::FILTER_H, P::CROP_H> h;
  PhaseAxis<P::PHASES_W, P::FILTER_W, P::CROP_W> w;

  explicit Phase(u32 group)
      : d{group / (P::PHASES_H * P::PHASES_W) % P::PHASES_D},
        h{group / P::PHASES_W % P::PHASES_H}, w{group % P::PHASES_W} {}

  // The index in the whole output of one of this phase's pixels.
  int pixel(const P& p, int x = 0, int y = 0, int plane = 0) const {
    const int line = (plane * P::PHASES_D + d.phase) * (p.OUT_HEIGHT * P::PHASES_H) + y * P::PHASES_H + h.phase;
    return line * (p.OUT_WIDTH * P::PHASES_W) + x * P::PHASES_W + w.phase;
  }

  bool has(u32 tap) const {
    return w.has(tap % P::TAPS_W) && h.has(tap / P::TAPS_W % P::TAPS_H) &&
           d.has(tap / (P::TAPS_W * P::TAPS_H));
  }

  // The index in the whole filter of one of this phase's taps. One that it lacks lies outside, so TMA reads nothing.
  int in_filter(u32 tap) const {
    if constexpr (!P::IS_TRANSPOSED) return tap;
    const int x = w.in_filter(tap % P::TAPS_W), y = h.in_filter(tap / P::TAPS_W % P::TAPS_H);
    const int z = has(tap) ? d.in_filter(tap / (P::TAPS_W * P::TAPS_H)) : P::FILTER_D;
    return (z * P::FILTER_H + y) * P::FILTER_W + x;
  }
};
