// Attention on wgmma, over keys so few that a whole row of scores fits in registers, and nothing is
// rescaled. The mask, if any, is the same for every query.
//
//                          all KEYS                           WIDTH
//                     +----------------+                   +--------+
//    warp 0, 16 rows  |                |                   |        |
//    ...              |     scores     |   x values   ->   |  acc   |   one tile of 64 queries
//    warp 3           |                |                   |        |
//                     +----------------+                   +--------+
//
// A block is one warpgroup. TMA loads one head's keys and values, and the block takes TILES of that
// head's queries in turn. Neighbouring blocks hide its waits. Of its warp's rows, a thread holds
// `lane / 4` and the one 8 below it, which are its two halves; and of every eight columns, a `pair`.

template <class Form, class T>
struct ShortAttention : Form {
  using Form::KEYS, Form::QUERIES, Form::PITCH, Form::TILES, Form::MASKED;

  static constexpr int GROUPS = ceil_div(KEYS, 16), BLOCKS = ceil_div(QUERIES, 64 * TILES);
  static constexpr int ROW_BYTES = PITCH * 2, BOX_BYTES = 16 * ROW_BYTES;
  static constexpr int KEY_BYTES = GROUPS * BOX_BYTES;

  using Queries = u32[PITCH / 16][4];
  using Scores = float[GROUPS * 8];
  using Weights = u32[GROUPS][4];
  using Accumulators = float[PITCH / 2];

  char* const shared;
  const u32 block;
  const float scale;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32, pair = lane % 4 * 2;

  // Shared memory: | keys | values | a box of results for each warp | mask | barriers |
  const u32 keys = shared_address(shared), values = keys + KEY_BYTES;
  const u32 staged = values + KEY_BYTES + warp * BOX_BYTES;
  float* const bias = reinterpret_cast<float*>(shared + 2 * KEY_BYTES + 4 * BOX_BYTES);
  const Barrier keys_loaded{shared_address(bias + GROUPS * 16)}, values_loaded = keys_loaded[1];

  const int first = block % BLOCKS * 64 * TILES;
  const int head = block / BLOCKS % Form::HEADS, batch = block / BLOCKS / Form::HEADS;

  void run(Heads<const T> q, const TensorMap& k, const TensorMap& v, Heads<const float> mask,
           const TensorMap& out) const {
    if (threadIdx.x < 2) {
      keys_loaded[threadIdx.x].init(1);
      k.prefetch(), v.prefetch(), out.prefetch();
    }
    fence_barrier_init<1>();
    await_predecessor();

    if (warp == 0 && elect_one()) fetch_keys_and_values(k, v);
    Queries queries;
    fetch_queries(queries, q, first);
    if (MASKED)
      for (int key = threadIdx.x; key < KEYS; key += 128) bias[key] = mask.at(batch, head, 0)[key];
    __syncthreads();

    const int end = min(first + 64 * TILES, QUERIES);
    NO_UNROLL for (int top = first; top < end; top += 64) {
      Scores scores;
      qk_gemm(scores, queries);
      if (TILES > 1 && top + 64 < end) fetch_queries(queries, q, top + 64);

      OnlineSoftmax softmax[2];
      Weights weights;
      mask_scores(scores, softmax, top);
      exponentiate(weights, softmax, scores);

      Accumulators acc;
      float factor[2];
      pv_gemm(acc, factor, weights, softmax);
      store_results(out, acc, factor, top);
    }
    tma_store_wait<0>();
  }

  void fetch_keys_and_values(const TensorMap& k, const TensorMap& v) const {
    keys_loaded.arrive_expect_tx(KEY_BYTES);
    tma_load(keys, k, keys_loaded, 0, 0, head / Form::HEADS_PER_KEY, batch);
    values_loaded.arrive_expect_tx(KEY_BYTES);
    tma_load(values, v, values_loaded, 0, 0, head / Form::HEADS_PER_KEY, batch);
  }

  void fetch_queries(Queries& queries, const Heads<const T>& q, int top) const {
    EACH(step, PITCH / 16) EACH(i, 4) {
      const int row = min(top + warp * 16 + i % 2 * 8 + lane / 4, QUERIES - 1);
      const int column = step * 16 + i / 2 * 8;
      queries[step][i] = column < Form::WIDTH ? word_at(q.at(batch, head, row) + column + pair) : 0;
    }
  }

  void qk_gemm(Scores& scores, const Queries& queries) const {
    keys_loaded.wait(0);
    wgmma_fence();
    EACH(step, PITCH / 16)
      Form::qk_wgmma(scores, queries[step], matrix_descriptor<ROW_BYTES>(keys) + step * 2, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(scores);
  }

  // Also finds each row's maximum. With no mask to add, the scale is left to `exponentiate`.
  void mask_scores(Scores& scores, OnlineSoftmax (&softmax)[2], int top) const {
    EACH(i, GROUPS * 8) {
      const int key = i / 4 * 8 + pair + i % 2, half = i / 2 % 2;
      if (MASKED) scores[i] = scores[i] * scale + bias[key];
      if (i / 4 * 8 + 8 > KEYS && key >= KEYS) scores[i] = -INF;
      if (Form::CAUSAL && key > top + warp * 16 + half * 8 + lane / 4) scores[i] = -INF;
      softmax[half].row_max = fmaxf(softmax[half].row_max, scores[i]);
    }
    EACH(half, 2) softmax[half].row_max = max_across_lanes(softmax[half].row_max);
  }

  void exponentiate(Weights& weights, OnlineSoftmax (&softmax)[2], const Scores& scores) const {
    EACH(i, GROUPS * 4) {
      float both[2];
      EACH(j, 2) both[j] = softmax[i % 2].add(scores[i * 2 + j], MASKED ? 1 : scale);
      weights[i / 4][i % 4] = pack(T(), both[0], both[1]);
      ASM("" : "+r"(weights[i / 4][i % 4]) :);  // written before wgmma's fence, not after
    }
  }

  // Each row's normalising factor is worked out while the tensor cores multiply.
  void pv_gemm(Accumulators& acc, float (&factor)[2], const Weights& weights, OnlineSoftmax (&softmax)[2]) const {
    values_loaded.wait(0);
    wgmma_fence();
    EACH(group, GROUPS)
      Form::pv_wgmma(acc, weights[group], matrix_descriptor<ROW_BYTES>(values) + group * ROW_BYTES, group > 0);
    wgmma_commit();

    EACH(half, 2) factor[half] = softmax[half].template normaliser_of_quad<EmptyRows(Form::EMPTY)>();
    wgmma_wait<0>();
    fence_operands(acc);
  }

  void store_results(const TensorMap& out, const Accumulators& acc, const float (&factor)[2], int top) const {
    tma_store_wait<0>();
    __syncwarp();
    EACH(piece, PITCH / 16) {
      u32 pairs[4];
      EACH(i, 4)
        pairs[i] = pack(T(), acc[piece * 8 + i * 2] * factor[i % 2],
                        acc[piece * 8 + i * 2 + 1] * factor[i % 2]);
      stmatrix(pairs, staged + fragment_row<ROW_BYTES>(piece));
    }
    tma_store_fence();
    if (elect_one()) tma_store(staged, out, 0, top + warp * 16, head, batch);
  }
};

// This awaits the kernel ahead.
template <class Form, class T>
void attend_at_once(Heads<const T> q, const TensorMap& k, const TensorMap& v,
                    Heads<const float> mask, const TensorMap& out, u32 block, float scale) {
  extern __shared__ __align__(1024) char shared[];
  ShortAttention<Form, T>{{}, shared, block, scale}.run(q, k, v, mask, out);
}
