// Attention on wgmma, over keys so few that a whole row of scores fits in registers, and nothing is
// rescaled. A mask that is the same for every query waits in shared memory.
//
//                          all keys                           WIDTH
//                     +----------------+                   +--------+
//    warp 0, 16 rows  |                |                   |        |
//    ...              |     scores     |   x values   ->   |  acc   |   one tile of 64 queries
//    warp 3           |                |                   |        |
//                     +----------------+                   +--------+
//
// A block is one warpgroup. TMA loads one head's keys and values, and the block takes TILES of that
// head's queries in turn. Neighbouring blocks hide its waits. Of its warp's rows, a thread holds
// `lane / 4` and the one 8 below it, which are its two halves; and of every eight columns, a `pair`.

template <class Form, class T, class Mod>
struct ShortAttention : Form {
  using Form::PITCH, Form::TILES;

  static constexpr int GROUPS = Form::MOST_KEYS / 16;
  // Otherwise the scale is left to `exponentiate`.
  static constexpr bool SCALES_FIRST = Mod::MASKED || Mod::CAPPED || Mod::HAS_SINKS;
  static constexpr bool SHARES_MASK = Mod::MASKED && !Mod::VARIES_BY_QUERY;
  static constexpr int ROW_BYTES = PITCH * 2, BOX_BYTES = 16 * ROW_BYTES;
  static constexpr int KEY_BYTES = GROUPS * BOX_BYTES;

  using Queries = u32[PITCH / 16][4];
  using Scores = float[GROUPS * 8];
  using Weights = u32[GROUPS][4];
  using Accumulators = float[PITCH / 2];

  char* const shared;
  const u32 block;
  Sizes sizes;
  const Mod mod;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32, pair = lane % 4 * 2;

  // Shared memory: | keys | values | a box of results for each warp | mask | barriers |
  const u32 keys = shared_address(shared), values = keys + KEY_BYTES;
  const u32 staged = values + KEY_BYTES + warp * BOX_BYTES;
  float* const bias = reinterpret_cast<float*>(shared + 2 * KEY_BYTES + 4 * BOX_BYTES);
  const Barrier keys_loaded{shared_address(bias + GROUPS * 16)}, values_loaded = keys_loaded[1];

  const u32 blocks = ceil_div(sizes.queries, 64 * TILES);
  const int first = block % blocks * 64 * TILES;
  const int head = block / blocks % sizes.heads, batch = block / blocks / sizes.heads;

  void run(Heads<const T> q, RaggedHeads k, RaggedHeads v, RaggedHeads out) {
    if (threadIdx.x < 2) {
      keys_loaded[threadIdx.x].init(1);
      k.map.prefetch(), v.map.prefetch(), out.map.prefetch();
    }
    fence_barrier_init<1>();
    await_predecessor();
    if constexpr (Mod::PACKED) {
      const Sequence own = sizes.enter(batch);
      if (first >= own.length) return;
      q = q.packed(own), k.pack(own, sizes.mask_keys), v.pack(own, sizes.mask_keys), out.pack(own, sizes.mask_keys);
    }

    if (warp == 0 && elect_one()) fetch_keys_and_values(k, v);
    Queries queries;
    fetch_queries(queries, q, first);
    if (SHARES_MASK)
      for (int key = threadIdx.x; key < sizes.keys; key += 128) bias[key] = mod.mask_at(batch, head, 0, key);
    __syncthreads();

    const int end = min(first + 64 * TILES, sizes.queries);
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
      pv_gemm(acc, factor, weights, softmax, top);
      store_results(out, acc, factor, top);
    }
    tma_store_wait<0>();
  }

  void fetch_keys_and_values(RaggedHeads k, RaggedHeads v) const {
    keys_loaded.arrive_expect_tx(KEY_BYTES);
    k.load(keys, keys_loaded, batch, head / sizes.heads_per_key, 0, 0);
    values_loaded.arrive_expect_tx(KEY_BYTES);
    v.load(values, values_loaded, batch, head / sizes.heads_per_key, 0, 0);
  }

  int row_of(int top, int half) const { return min(top + warp * 16 + half * 8 + lane / 4, sizes.queries - 1); }

  void fetch_queries(Queries& queries, const Heads<const T>& q, int top) const {
    EACH(step, PITCH / 16) EACH(i, 4) {
      const int row = row_of(top, i % 2), column = step * 16 + i / 2 * 8;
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

  // Also finds each row's maximum.
  void mask_scores(Scores& scores, OnlineSoftmax (&softmax)[2], int top) const {
    if (SCALES_FIRST) EACH(i, GROUPS * 8) scores[i] = mod.scaled(scores[i]);
    if constexpr (Mod::MASKED && !SHARES_MASK)
      mod.template add_mask<Form::LEAST_KEYS>(scores, 1, batch, head, {row_of(top, 0), row_of(top, 1)}, pair, sizes);
    EACH(i, GROUPS * 8) {
      const int key = i / 4 * 8 + pair + i % 2, half = i / 2 % 2;
      if (SHARES_MASK) scores[i] += bias[key];
      if ((Mod::PACKED || i / 4 * 8 + 8 > Form::LEAST_KEYS) && key >= sizes.keys) scores[i] = -INF;
      if (Mod::CAUSAL && key > top + warp * 16 + half * 8 + lane / 4) scores[i] = -INF;
      softmax[half].row_max = fmaxf(softmax[half].row_max, scores[i]);
    }
    EACH(half, 2) softmax[half].row_max = max_across_lanes(softmax[half].row_max);
  }

  void exponentiate(Weights& weights, OnlineSoftmax (&softmax)[2], const Scores& scores) const {
    EACH(i, GROUPS * 4) {
      float both[2];
      EACH(j, 2) both[j] = softmax[i % 2].add(scores[i * 2 + j], SCALES_FIRST ? 1 : mod.scale);
      weights[i / 4][i % 4] = pack(T(), both[0], both[1]);
      ASM("" : "+r"(weights[i / 4][i % 4]) :);  // written before wgmma's fence, not after
    }
  }

  // Each row's normalising factor is worked out while the tensor cores multiply.
  void pv_gemm(Accumulators& acc, float (&factor)[2], const Weights& weights, OnlineSoftmax (&softmax)[2],
               int top) const {
    values_loaded.wait(0);
    wgmma_fence();
    EACH(group, GROUPS)
      Form::pv_wgmma(acc, weights[group], matrix_descriptor<ROW_BYTES>(values) + group * ROW_BYTES, group > 0);
    wgmma_commit();

    EACH(half, 2) factor[half] = mod.normaliser(softmax[half].across_quad(), batch, head, row_of(top, half));
    wgmma_wait<0>();
    fence_operands(acc);
  }

  void store_results(RaggedHeads out, const Accumulators& acc, const float (&factor)[2], int top) const {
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
    if (elect_one()) out.store(staged, batch, head, top + warp * 16, 0);
  }
};

// This awaits the kernel ahead.
template <class Form, class T, class Mod>
void attend_at_once(Heads<const T> q, RaggedHeads k, RaggedHeads v, RaggedHeads out, u32 block, Sizes sizes, Mod mod) {
  extern __shared__ __align__(1024) char shared[];
  ShortAttention<Form, T, Mod>{{}, shared, block, sizes, mod}.run(q, k, v, out);
}
