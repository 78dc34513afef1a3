// FlashAttention-2 on mma.sync. Lengths are arguments, so any shape runs at once.
//
//                          KEYS at a time ->                    VALUE_WIDTH
//                     +--------+--------+--------+             +---------+
//    warp 0, slab 0   | scores |        |        |             |   acc   |
//            slab 1   |        |        |        |  x values   |         |
//    warp 1, ...      |        |        |        |             |         |
//                     +--------+--------+--------+             +---------+
//
// A block takes queries of one head: SLABS of 16 for each of its WARPS. A second slab halves what
// is read from shared memory for each product. cp.async loads the next tile of keys and values while the
// block works on one. Of a slab's rows, a thread holds `lane / 4` and the one 8 below it, which are
// its two halves; and of every eight columns, the two from `lane % 4 * 2`.

// The elements in 16 bytes. One instruction takes a step of two such chunks.
template <class T>
constexpr int CHUNK = 16 / sizeof(T);

// Starts copying a tile of queries, keys or values. Whatever lies past `rows` or WIDTH becomes zero.
template <int WIDTH, int THREADS, class T, int TILE, int PITCH>
void fetch_tile(T (&tile)[TILE][PITCH], const T* first, i64 row_stride, int rows) {
  constexpr int CHUNKS = PITCH / CHUNK<T> - 1, ROUNDS = ceil_div(TILE * CHUNKS, THREADS);
  EACH(round, ROUNDS) {
    const u32 chunk = round * THREADS + threadIdx.x % THREADS;
    const int row = chunk / CHUNKS, column = chunk % CHUNKS * CHUNK<T>;
    if (row >= TILE) break;
    bool inside = row < rows && column < WIDTH;
    cp_async<16>(&tile[row][column], inside ? first + row * row_stride + column : first, inside);
  }
}

template <class Tiling, class T, class Mod>
struct Attention : Tiling {
  using Tiling::WARPS, Tiling::SLABS, Tiling::KEYS, Tiling::KEY_STEPS, Tiling::VALUE_STEPS;
  using Arithmetic = typename Tiling::Arithmetic;

  static constexpr int STEP = 2 * CHUNK<T>, OCTETS = VALUE_STEPS * STEP / 8;
  static constexpr int WARP_ROWS = SLABS * 16, ROWS = WARPS * WARP_ROWS, THREADS = WARPS * 32;
  // Where nothing else is done to scores, their scale can wait for the product before the exponential.
  static constexpr bool SCALES_LATE = Tiling::KEEPS_ORDER && !(Mod::MASKED || Mod::CAPPED);

  // A chunk of padding puts the rows that ldmatrix reads together in different banks.
  static constexpr int KEY_PITCH = KEY_STEPS * STEP + CHUNK<T>, VALUE_PITCH = VALUE_STEPS * STEP + CHUNK<T>;
  struct Stage {
    T keys[KEYS][KEY_PITCH], values[KEYS][VALUE_PITCH];
  };
  using Scores = float[SLABS][KEYS / 8][4];

  // The second stage's room also holds the queries at the start, and the results at the end.
  Stage* const stages;
  const Mod& mod;
  const Sizes& sizes;
  const int batch, head, block_start;

  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * WARP_ROWS, warp_start = block_start + warp_row;
  u32 query[SLABS][KEY_STEPS][4];
  float acc[SLABS][OCTETS][4] = {};
  OnlineSoftmax softmax[SLABS][2];

  int row_at(int slab, int half) const { return min(warp_start + slab * 16 + half * 8 + lane / 4, sizes.queries - 1); }
  float late_scale() const { return SCALES_LATE ? mod.scale : 1; }

  void run(Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<T> out) {
    const int queries = sizes.queries, keys = sizes.keys, key_head = head / sizes.heads_per_key;
    auto& query_tile = *reinterpret_cast<T(*)[ROWS][KEY_PITCH]>(stages + 1);
    fetch_tile<Tiling::KEY_WIDTH, THREADS>(query_tile, q.at(batch, head, block_start), q.row_stride, queries - block_start);

    const Span visible = mod.template visible_keys<ROWS>(batch, head, block_start, sizes);
    auto fetch = [&](Stage& stage, int start) {
      fetch_tile<Tiling::KEY_WIDTH, THREADS>(stage.keys, k.at(batch, key_head, start), k.row_stride, keys - start);
      fetch_tile<Tiling::VALUE_WIDTH, THREADS>(stage.values, v.at(batch, key_head, start), v.row_stride, keys - start);
      cp_async_commit();
    };
    const int begin = visible.begin / KEYS * KEYS;
    fetch(stages[0], begin);

    Span plain = mod.plain_keys(batch, head, warp_start, sizes);
    EACH(slab, SLABS - 1) {
      const Span next = mod.plain_keys(batch, head, warp_start + 16 * (slab + 1), sizes);
      plain = {max(plain.begin, next.begin), min(plain.end, next.end)};
    }
    cp_async_wait_and_sync<0>();
    EACH(slab, SLABS) EACH(step, KEY_STEPS)
      ldmatrix<false>(query[slab][step], &query_tile[warp_row + slab * 16 + lane % 16][step * STEP + lane / 16 * CHUNK<T>]);

    const int end = Mod::CAUSAL ? min(visible.end, warp_start + WARP_ROWS) : visible.end;
    for (int start = begin, stage = 0; start < visible.end; start += KEYS, stage ^= 1) {
      cp_async_wait_and_sync<0>();
      if (start + KEYS < visible.end) fetch(stages[stage ^ 1], start + KEYS);
      if (warp_start >= queries || start >= end) continue;

      const bool masked = mod.masks_any(plain, start, min(start + KEYS, keys));
      const bool ragged = start + KEYS > (Mod::CAUSAL ? min(end, warp_start + 1) : end);
      if (ragged) take<true>(stages[stage], start, end, masked);
      else take<false>(stages[stage], start, end, masked);
    }
    __syncthreads();
    finish(out);
  }

  // Takes a tile of keys into the accumulators. If it is RAGGED, some of them lie past the `end`
  // of what the warp sees, or after a query.
  template <bool RAGGED>
  void take(const Stage& stage, int start, int end, bool masked) {
    auto is_seen = [&](int group) { return !RAGGED || start + group * 16 < end; };
    Scores scores = {};
    EACH(group, KEYS / 16) if (is_seen(group)) multiply_keys(scores, stage, group);

    auto key_at = [&](int octet, int i) { return start + octet * 8 + lane % 4 * 2 + i % 2; };
    auto each_score = [&](auto change) {
      EACH(slab, SLABS) EACH(octet, KEYS / 8) EACH(i, 4) change(scores[slab][octet][i], row_at(slab, i / 2), key_at(octet, i));
    };
    if (masked)
      each_score([&](float& score, int row, int key) {
        score = mod.scaled(score) + mod.mask_at(batch, head, row, RAGGED ? min(key, sizes.keys - 1) : key);
      });
    else if (!SCALES_LATE)
      each_score([&](float& score, int, int) { score = mod.scaled(score); });
    if (RAGGED)
      each_score([&](float& score, int row, int key) {
        if (key >= sizes.keys || (Mod::CAUSAL && key > row)) score = -INF;
      });

    weigh(scores);
    EACH(group, KEYS / 16) if (is_seen(group)) multiply_values(scores, stage, group);
  }

  // scores += queries x a group of 16 keys
  void multiply_keys(Scores& scores, const Stage& stage, int group) const {
    EACH(step, KEY_STEPS) {
      u32 b[4];
      ldmatrix<false>(b, &stage.keys[group * 16 + lane / 16 * 8 + lane % 8][step * STEP + lane / 8 % 2 * CHUNK<T>]);
      EACH(slab, SLABS) EACH(j, 2) mma_sync(Arithmetic(), scores[slab][group * 2 + j], query[slab][step], b[j * 2], b[j * 2 + 1]);
    }
  }

  // Turns the scores into weights.
  void weigh(Scores& scores) {
    EACH(slab, SLABS) EACH(half, 2) {
      OnlineSoftmax& row = softmax[slab][half];
      float new_max = row.row_max;
      EACH(octet, KEYS / 8) EACH(i, 2) new_max = fmaxf(new_max, scores[slab][octet][half * 2 + i]);
      const float correction = row.rescale(max_across_lanes(new_max), late_scale());
      EACH(octet, OCTETS) EACH(i, 2) acc[slab][octet][half * 2 + i] *= correction;
      EACH(octet, KEYS / 8) EACH(i, 2) {
        float& score = scores[slab][octet][half * 2 + i];
        score = row.add(score, late_scale());
      }
    }
  }

  // acc += weights x a group of 16 values
  void multiply_values(const Scores& weights, const Stage& stage, int group) {
    u32 a[SLABS][4];
    if constexpr (sizeof(T) == 2) {
      EACH(slab, SLABS) EACH(i, 4) {
        const float* pair = &weights[slab][group * 2 + i / 2][i % 2 * 2];
        a[slab][i] = pack(T(), pair[0], pair[1]);
      }
      EACH(step, OCTETS / 2) {
        u32 b[4];
        ldmatrix<true>(b, &stage.values[group * 16 + lane % 16][step * 16 + lane / 16 * 8]);
        EACH(slab, SLABS) EACH(j, 2) mma_sync(T(), acc[slab][step * 2 + j], a[slab], b[j * 2], b[j * 2 + 1]);
      }
    } else {
      // The instruction wants terms four apart. Any order adds up alike, so a thread keeps its two keys.
      EACH(eight, 2) {
        EACH(slab, SLABS) EACH(i, 4) a[slab][i] = __float_as_uint(weights[slab][group * 2 + eight][i % 2 * 2 + i / 2]);
        const auto* rows = &stage.values[group * 16 + eight * 8 + lane % 4 * 2];
        EACH(octet, OCTETS) EACH(slab, SLABS)
          mma_sync(Arithmetic(), acc[slab][octet], a[slab], __float_as_uint(rows[0][octet * 8 + lane / 4]),
                   __float_as_uint(rows[1][octet * 8 + lane / 4]));
      }
    }
  }

  // Normalises a warp's results, and stores them by way of shared memory, so that whole rows leave together.
  void finish(Heads<T> out) const {
    auto* rows = reinterpret_cast<T(*)[VALUE_PITCH]>(stages + 1) + warp_row;
    EACH(slab, SLABS) EACH(half, 2) {
      OnlineSoftmax whole = softmax[slab][half].across_quad();
      whole.row_max *= late_scale();
      const float factor = mod.normaliser(whole, batch, head, row_at(slab, half));
      EACH(octet, OCTETS) {
        const float results[2] = {acc[slab][octet][half * 2] * factor, acc[slab][octet][half * 2 + 1] * factor};
        store(results, &rows[slab * 16 + half * 8 + lane / 4][octet * 8 + lane % 4 * 2]);
      }
    }
    __syncwarp();
    using Chunk = Vector<u32, 4>;
    constexpr int CHUNKS = Tiling::VALUE_WIDTH / CHUNK<T>;
    EACH(round, ceil_div(WARP_ROWS * CHUNKS, 32)) {
      const u32 chunk = round * 32 + lane, row = chunk / CHUNKS, column = chunk % CHUNKS * CHUNK<T>;
      if (row < WARP_ROWS && warp_start + row < sizes.queries)
        *reinterpret_cast<Chunk*>(out.at(batch, head, warp_start + row) + column) = *reinterpret_cast<const Chunk*>(&rows[row][column]);
    }
  }
};

template <class Tiling, class T, class Mod>
void attend(Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<T> out, Sizes sizes, Mod mod) {
  using Kernel = Attention<Tiling, T, Mod>;
  extern __shared__ __align__(16) char shared[];
  const int blocks = ceil_div(sizes.queries, Kernel::ROWS);
  const int head = blockIdx.x / blocks % sizes.heads, batch = blockIdx.x / blocks / sizes.heads;
  // Later rows see more keys, so their blocks start first.
  const int block = Mod::CAUSAL || Mod::HAS_SPANS ? blocks - 1 - blockIdx.x % blocks : blockIdx.x % blocks;
  if constexpr (Mod::PACKED) {
    const Sequence own = sizes.enter(batch);
    if (block * Kernel::ROWS >= own.length) return;
    q = q.packed(own), k = k.packed(own), v = v.packed(own), out = out.packed(own);
  }
  Kernel{{}, reinterpret_cast<typename Kernel::Stage*>(shared), mod, sizes, batch, head, block * Kernel::ROWS}.run(q, k, v, out);
}
