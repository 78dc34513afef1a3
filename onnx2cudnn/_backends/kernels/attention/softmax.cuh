// The online softmax of FlashAttention, which every attention kernel uses.
//
// A row's keys come a tile at a time. Each score s has the weight exp(s - row_max), by the highest
// score so far. When that rises, the weights' sum and the accumulator of weights x values shrink to
// match. At the end the accumulator is divided by the sum.

// Over the lanes of a warp that differ only in the bits from FIRST up to END. By default that is a
// quad, whose four lanes share the rows of an MMA's accumulator.
template <int FIRST = 1, int END = 4>
float max_across_lanes(float x) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, bit));
  return x;
}

template <int FIRST = 1, int END = 4>
float sum_across_lanes(float x) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) x += __shfl_xor_sync(~0u, x, bit);
  return x;
}

// One row's state. `row_sum` counts only the weights that this thread has made.
struct OnlineSoftmax {
  // The lowest finite float, so that a tile of -inf alone makes no NaN.
  float row_max = -0x1.fffffep127f, row_sum = 0;

  // exp(score - row_max). Both may still lack a positive `scale`.
  float weight_of(float score, float scale = 1) const { return exp2_approx((score - row_max) * (scale * LOG2_E)); }

  // Takes a new maximum, and gives the correction that the accumulator needs.
  float rescale(float new_max, float scale = 1) {
    const float old_max = row_max;
    row_max = new_max;
    const float correction = weight_of(old_max, scale);
    row_sum *= correction;
    return correction;
  }

  // Gives a score's weight, and counts it.
  float add(float score, float scale = 1) { return count(weight_of(score, scale)); }
  float count(float weight) { return row_sum += weight, weight; }

  // The whole row's state, where a quad has shared it.
  OnlineSoftmax across_quad() const { return {row_max, sum_across_lanes(row_sum)}; }
};
