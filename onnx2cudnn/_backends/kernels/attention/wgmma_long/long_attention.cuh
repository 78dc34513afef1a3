// Attention on wgmma and TMA, after FlashAttention-3. It skips the keys that a mask hides.
//
//                       TILE keys at a time ->                  VALUE_WIDTH
//                    +--------+--------+- - - - +               +---------+
//    warpgroup 0, 64 | plain  | masked |        |               |   acc   |
//    warpgroup 1     | scores | scores | hidden |   x values    |         |
//    ...             |        |        |        |               |         |
//                    +--------+--------+- - - - +               +---------+
//
// A block takes 64 queries of one head for each of its WARPGROUPS. Keys and values each pass through
// a ring of STAGES, and the last warp to finish with a stage refills it, so no warp is a producer.
// In shared memory a matrix is cut into panels of PANEL columns, the widest that TMA swizzles.
//
// Where heads are too few to fill the GPU, a block has several SPLITS of such warpgroups. They take the
// same queries, and each a share of the keys, through rings of its own. The first merges their results.
//
// One warpgroup's softmax runs while another multiplies. With OVERLAP, it also runs beside its own
// product of the tile before, which takes more registers. Of its warp's 16 rows, a thread holds
// `lane / 4` and the one 8 below it, which are its two halves; and of every eight columns, a `pair`.

template <class Form, class T, class Mod>
struct LongAttention : Form {
  using Form::WARPGROUPS, Form::TILE, Form::STAGES, Form::PANEL, Form::SPLITS;

  static constexpr int ROWS = WARPGROUPS * 64, WARPS = WARPGROUPS * 4;
  static constexpr int KEY_STEPS = ceil_div(Form::KEY_WIDTH, 16);
  static constexpr int VALUE_STEPS = ceil_div(Form::VALUE_WIDTH, 16);
  static constexpr int KEY_PANELS = ceil_div(Form::KEY_WIDTH, PANEL);
  static constexpr int VALUE_PANELS = ceil_div(Form::VALUE_WIDTH, PANEL);
  static constexpr int PITCH = PANEL * 2, STEPS_PER_PANEL = PANEL / 16;
  static constexpr int QUERY_PANEL_BYTES = ROWS * PITCH, PANEL_BYTES = TILE * PITCH;

  // Shared memory: | queries, and later results | each split's keys and values | barriers | counts |
  static constexpr int KEYS_AT = (KEY_PANELS > VALUE_PANELS ? KEY_PANELS : VALUE_PANELS) * QUERY_PANEL_BYTES;
  static constexpr int VALUES_AT = KEYS_AT + STAGES * KEY_PANELS * PANEL_BYTES;
  static constexpr int SPLIT_BYTES = STAGES * (KEY_PANELS + VALUE_PANELS) * PANEL_BYTES, SLOTS = SPLITS * 2 * STAGES;
  static constexpr int BARRIERS_AT = KEYS_AT + SPLITS * SPLIT_BYTES, COUNTS_AT = BARRIERS_AT + 8 * (SLOTS + 1);

  using Scores = float[TILE / 2];
  using Weights = u32[TILE / 16][4];
  using Accumulators = float[VALUE_STEPS * 8];

  // A thread's two rows, and the corrections that their accumulators have yet to get.
  struct Rows {
    OnlineSoftmax softmax[2];
    float correction[2];
  };

  char* const shared;
  RaggedHeads k, v;
  Sizes sizes;
  const u32 heads_at_once;
  const Mod mod;
  const u32 base = shared_address(shared);
  const int warp_in_block = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int split = SPLITS > 1 ? warp_in_block / WARPS : 0, warp = warp_in_block - split * WARPS;
  const int lane = threadIdx.x % 32, pair = lane % 4 * 2;

  // Later queries see more keys, so among `heads_at_once` their blocks start first.
  const u32 blocks = ceil_div(sizes.queries, ROWS), place = blockIdx.x % (heads_at_once * blocks);
  const u32 head_number = blockIdx.x / (heads_at_once * blocks) * heads_at_once + place % heads_at_once;
  const int head = head_number % sizes.heads, batch = head_number / sizes.heads;
  const int key_head = u32(head) / sizes.heads_per_key;
  const int block_top = (blocks - 1 - place / heads_at_once) * ROWS, top = block_top + warp * 16;

  int first_key, tiles;  // that the split reads
  Span plain;            // for this warp

  void run(RaggedHeads q, RaggedHeads out) {
    const Barrier barriers{base + BARRIERS_AT}, queries_loaded = barriers[SLOTS];
    if (threadIdx.x <= SLOTS) {
      barriers[threadIdx.x].init(1);
      reinterpret_cast<u32*>(shared + COUNTS_AT)[threadIdx.x] = 0;
      q.map.prefetch(), k.map.prefetch(), v.map.prefetch();
    }
    fence_barrier_init<1>();
    await_predecessor();
    if constexpr (Mod::PACKED) {
      const Sequence own = sizes.enter(batch);
      if (block_top >= own.length) return;
      q.pack(own, sizes.mask_keys), k.pack(own, sizes.mask_keys), v.pack(own, sizes.mask_keys), out.pack(own, sizes.mask_keys);
    }

    if (warp_in_block == 0 && elect_one()) {
      queries_loaded.arrive_expect_tx(KEY_PANELS * QUERY_PANEL_BYTES);
      EACH(panel, KEY_PANELS)
        q.load(base + panel * QUERY_PANEL_BYTES, queries_loaded, batch, head, block_top, panel * PANEL);
    }
    __syncwarp();
    share_keys(mod.template visible_keys<ROWS>(batch, head, block_top, sizes));
    if (warp == 0 && elect_one())
      EACH(tile, STAGES) if (tile < tiles) fetch<false>(tile), fetch<true>(tile);
    __syncwarp();
    plain = mod.plain_keys(batch, head, top, sizes);

    Accumulators acc = {};
    Rows rows;
    queries_loaded.wait(0);
    if constexpr (!Form::OVERLAP) mainloop(acc, rows);
    else if (SPLITS == 1 || tiles > 0) mainloop_overlapped(acc, rows);
    if constexpr (SPLITS > 1) merge_splits(acc, rows);
    if (split == 0) store_results(out, acc, rows);
  }

  // A window's tiles start where it does.
  void share_keys(Span visible) {
    constexpr int ALIGNMENT = Form::WHOLE_TILES ? TILE : 8;
    first_key = u32(visible.begin) / ALIGNMENT * ALIGNMENT, tiles = ceil_div(visible.end - first_key, TILE);
    if constexpr (SPLITS > 1) {
      const int earlier = tiles * split / SPLITS;
      first_key += earlier * TILE, tiles = tiles * (split + 1) / SPLITS - earlier;
    }
  }

  // Each thread of a later split hands its state to its twin in the first, where its rings were.
  void merge_splits(Accumulators& acc, Rows& rows) const {
    constexpr int COUNT = VALUE_STEPS * 8, THREADS = WARPS * 32;
    static_assert((COUNT + 4) * THREADS * 4 <= SPLIT_BYTES);
    auto state = [&](int of, int i) -> float& {
      return reinterpret_cast<float*>(shared + KEYS_AT + of * SPLIT_BYTES)[i * THREADS + threadIdx.x % THREADS];
    };
    __syncthreads();
    if (split > 0) {
      EACH(i, COUNT) state(split, i) = acc[i];
      EACH(half, 2)
        state(split, COUNT + half) = rows.softmax[half].row_max, state(split, COUNT + 2 + half) = rows.softmax[half].row_sum;
    }
    __syncthreads();
    if (split == 0) EACH(later, SPLITS - 1) {
      float weight[2];
      EACH(half, 2) {
        OnlineSoftmax& own = rows.softmax[half];
        const float their_max = state(later + 1, COUNT + half);
        rows.correction[half] = own.rescale(fmaxf(own.row_max, their_max));
        weight[half] = own.weight_of(their_max);
        own.count(weight[half] * state(later + 1, COUNT + 2 + half));
      }
      EACH(i, COUNT) acc[i] = acc[i] * rows.correction[i / 2 % 2] + state(later + 1, i) * weight[i / 2 % 2];
    }
  }

  void mainloop(Accumulators& acc, Rows& rows) const {
    NO_UNROLL for (int tile = 0; tile < tiles; ++tile) {
      Scores scores;
      Weights weights;
      start_qk_gemm(scores, tile);
      finish<false, 0>(scores, tile);
      softmax_step(scores, rows, tile);
      prepare_pv_gemm(weights, acc, scores, rows);
      start_pv_gemm(acc, weights, tile);
      finish<true, 0>(acc, tile);
    }
  }

  void mainloop_overlapped(Accumulators& acc, Rows& rows) const {
    Scores scores;
    Weights weights;
    start_qk_gemm(scores, 0);
    finish<false, 0>(scores, 0);
    softmax_step(scores, rows, 0);
    prepare_pv_gemm(weights, acc, scores, rows);
    NO_UNROLL for (int tile = 1; tile < tiles; ++tile) {
      start_qk_gemm(scores, tile);
      start_pv_gemm(acc, weights, tile - 1);
      finish<false, 1>(scores, tile);
      softmax_step(scores, rows, tile);
      fence_operands(scores);
      finish<true, 0>(acc, tile - 1);
      prepare_pv_gemm(weights, acc, scores, rows);
    }
    start_pv_gemm(acc, weights, tiles - 1);
    finish<true, 0>(acc, tiles - 1);
  }

  // ---- The two rings: that of the VALUES, or else that of the keys ----

  template <bool VALUES>
  Barrier loaded(u32 slot) const { return Barrier{base + BARRIERS_AT}[(split * 2 + VALUES) * STAGES + slot]; }

  // How many warps have finished with a stage.
  template <bool VALUES>
  u32* count_of(u32 slot) const { return reinterpret_cast<u32*>(shared + COUNTS_AT) + (split * 2 + VALUES) * STAGES + slot; }

  template <bool VALUES>
  u32 stage_of(u32 tile) const {
    return base + split * SPLIT_BYTES + (VALUES ? VALUES_AT : KEYS_AT) +
           tile % STAGES * (VALUES ? VALUE_PANELS : KEY_PANELS) * PANEL_BYTES;
  }

  template <bool VALUES>
  void fetch(u32 tile) const {
    constexpr int PANELS = VALUES ? VALUE_PANELS : KEY_PANELS;
    const Barrier done = loaded<VALUES>(tile % STAGES);
    done.arrive_expect_tx(PANELS * PANEL_BYTES);
    EACH(panel, PANELS)
      (VALUES ? v : k).load(stage_of<VALUES>(tile) + panel * PANEL_BYTES, done, batch, key_head,
                            first_key + tile * TILE, panel * PANEL);
  }

  // Waits for a product that has PENDING others behind it, and gives up its stage.
  template <bool VALUES, int PENDING, int N>
  void finish(float (&product)[N], u32 tile) const {
    wgmma_wait<PENDING>();
    fence_operands(product);
    if (int(tile) + STAGES < tiles && elect_one())
      if (is_last_arrival(shared_address(count_of<VALUES>(tile % STAGES)), WARPS)) fetch<VALUES>(tile + STAGES);
    __syncwarp();
  }

  // ---- Products ----

  void start_qk_gemm(Scores& scores, u32 tile) const {
    const u64 queries = matrix_descriptor<PITCH>(base + warp / 4 * 64 * PITCH);
    const u64 keys = matrix_descriptor<PITCH>(stage_of<false>(tile));
    loaded<false>(tile % STAGES).wait(tile / STAGES % 2);
    wgmma_fence();
    EACH(step, KEY_STEPS) {
      const int panel = step / STEPS_PER_PANEL, within = step % STEPS_PER_PANEL * 2;
      Form::qk_wgmma(scores, queries + panel * QUERY_PANEL_BYTES / 16 + within,
                     keys + panel * PANEL_BYTES / 16 + within, step > 0);
    }
    wgmma_commit();
  }

  void prepare_pv_gemm(Weights& weights, Accumulators& acc, const Scores& scores, const Rows& rows) const {
    EACH(i, VALUE_STEPS * 8) acc[i] *= rows.correction[i / 2 % 2];
    EACH(i, TILE / 4) {
      weights[i / 4][i % 4] = pack(T(), scores[i * 2], scores[i * 2 + 1]);
      ASM("" : "+r"(weights[i / 4][i % 4]) :);  // written before wgmma's fence, not after
    }
    fence_operands(acc);
  }

  void start_pv_gemm(Accumulators& acc, const Weights& weights, u32 tile) const {
    const u64 values = matrix_descriptor<PITCH, 8 * PITCH, PANEL_BYTES>(stage_of<true>(tile));
    loaded<true>(tile % STAGES).wait(tile / STAGES % 2);
    wgmma_fence();
    EACH(group, TILE / 16) Form::pv_wgmma(acc, weights[group], values + group * PITCH);
    wgmma_commit();
  }

  // ---- Softmax ----

  int row_of(int half) const { return min(top + half * 8 + lane / 4, sizes.queries - 1); }

  // Gives the factor that the scores still lack.
  float mask_scores(Scores& scores, int start) const {
    const int keys = sizes.keys;
    const bool is_whole = (Form::WHOLE_TILES && !Mod::PACKED) || start + TILE <= keys;
    const float unit = Mod::CAPPED ? 1 : mod.scale;
    if (Mod::CAPPED) EACH(i, TILE / 2) scores[i] = mod.scaled(scores[i]);

    const bool masked = mod.masks_any(plain, start, min(start + TILE, keys));
    if (masked)
      mod.template add_mask<Form::WHOLE_TILES ? TILE : 0>(scores, unit, batch, head, {row_of(0), row_of(1)}, start + pair, sizes);
    if (!is_whole || (Mod::CAUSAL && start + TILE - 1 > top)) EACH(half, 2) {
      const int last = (Mod::CAUSAL ? min(top + half * 8 + lane / 4, keys - 1) : keys - 1) - start - pair;
      EACH(octet, TILE / 8) EACH(i, 2) if (octet * 8 + i > last) scores[octet * 4 + half * 2 + i] = -INF;
    }
    return masked ? 1 : unit;
  }

  void softmax_step(Scores& scores, Rows& rows, int tile) const {
    const int start = first_key + tile * TILE;
    __builtin_assume(start >= 0);  // so that a mask's divisions of a key are shifts
    const float unit = mask_scores(scores, start);
    auto& softmax = rows.softmax;
    float slope[2], offset[2];
    EACH(half, 2) {
      float maxima[2] = {scores[half * 2], scores[half * 2 + 1]};
      EACH(octet, TILE / 8) EACH(i, 2) maxima[i] = fmaxf(maxima[i], scores[octet * 4 + half * 2 + i]);
      const float tile_max = __fmul_rn(max_across_lanes(fmaxf(maxima[0], maxima[1])), unit);
      rows.correction[half] = softmax[half].rescale(fmaxf(softmax[half].row_max, tile_max));
      slope[half] = unit * LOG2_E, offset[half] = -softmax[half].row_max * LOG2_E;
    }

    // One multiply-add gives each exponent, unless the rounding of its offset would show.
    if (__any_sync(~0u, fmaxf(fabsf(softmax[0].row_max), fabsf(softmax[1].row_max)) > 1024)) {
      EACH(i, TILE / 2) scores[i] = __fmul_rn(scores[i], unit) - softmax[i / 2 % 2].row_max;
      EACH(half, 2) slope[half] = LOG2_E, offset[half] = 0;
    }
    EACH(i, TILE / 2) {
      const int half = i / 2 % 2;
      scores[i] = softmax[half].count(exp2_approx(scores[i] * slope[half] + offset[half]));
    }
  }

  // A warp's results leave from where its queries were.
  void store_results(RaggedHeads out, const Accumulators& acc, Rows& rows) const {
    float factor[2];
    EACH(half, 2) factor[half] = mod.normaliser(rows.softmax[half].across_quad(), batch, head, row_of(half));
    const u32 staged = base + warp * 16 * PITCH;
    EACH(step, VALUE_STEPS) {
      u32 pairs[4];
      EACH(i, 4)
        pairs[i] = pack(T(), acc[step * 8 + i * 2] * factor[i % 2], acc[step * 8 + i * 2 + 1] * factor[i % 2]);
      stmatrix(pairs, staged + step / STEPS_PER_PANEL * QUERY_PANEL_BYTES +
                          fragment_row<PITCH>(step % STEPS_PER_PANEL));
    }
    tma_store_fence();
    if (elect_one()) {
      EACH(panel, VALUE_PANELS) out.store(staged + panel * QUERY_PANEL_BYTES, batch, head, top, panel * PANEL);
      tma_store_wait<0>();
    }
  }
};

// This awaits the kernel ahead.
template <class Form, class T, class Mod>
void attend_in_tiles(RaggedHeads q, RaggedHeads k, RaggedHeads v, RaggedHeads out, Sizes sizes, u32 heads_at_once,
                     Mod mod) {
  extern __shared__ __align__(1024) char shared[];
  LongAttention<Form, T, Mod>{{}, shared, k, v, sizes, heads_at_once, mod}.run(q, out);
}
