// FlashAttention-2 on mma.sync. Lengths are arguments, so any shape runs at once.
//
//                        TILE keys at a time ->                 VALUE_WIDTH
//                     +--------+--------+--------+             +---------+
//    warp 0, 16 rows  | scores |        |        |             |   acc   |
//    warp 1           |        |        |        |  x values   |         |
//    ...              |        |        |        |             |         |
//                     +--------+--------+--------+             +---------+
//
// A block takes 16 queries of one head for each of its WARPS, and cp.async loads the next tile of
// keys and values while it works on one. Of its warp's rows, a thread holds `lane / 4` and the one 8
// below it, which are its two halves; and of every eight columns, the two from `lane % 4 * 2`.

// The elements in 16 bytes. One instruction takes a step of two such chunks.
template <class T>
constexpr int CHUNK = 16 / sizeof(T);

// Starts copying a tile of keys or values. Whatever lies past `rows` or WIDTH becomes zero.
template <int WIDTH, int THREADS, class T, int TILE, int PITCH>
void fetch_tile(T (&tile)[TILE][PITCH], const T* first, i64 row_stride, int rows) {
  constexpr int CHUNKS = PITCH / CHUNK<T> - 1, ROUNDS = ceil_div(TILE * CHUNKS, THREADS);
  EACH(round, ROUNDS) {
    int chunk = round * THREADS + threadIdx.x, row = chunk / CHUNKS, column = chunk % CHUNKS * CHUNK<T>;
    if (row >= TILE) break;
    bool inside = row < rows && column < WIDTH;
    cp_async<16>(&tile[row][column], inside ? first + row * row_stride + column : first, inside);
  }
}

// scores += queries x keys, for the groups of 16 keys from `start` that begin before `end`.
template <class Arithmetic, class T, int TILE, int PITCH, int STEPS>
void qk_gemm(float (&scores)[TILE / 8][4], const u32 (&query)[STEPS][4],
             const T (&tiles)[2][TILE][PITCH], int stage, int start, int end, int lane) {
  EACH(group, TILE / 16) if (start + group * 16 < end) EACH(step, STEPS) {
    u32 fragments[4];
    int key = group * 16 + lane / 16 * 8 + lane % 8;
    ldmatrix<false>(fragments, &tiles[stage][key][(step * 2 + lane / 8 % 2) * CHUNK<T>]);
    mma_sync(Arithmetic(), scores[group * 2], query[step], fragments[0], fragments[1]);
    mma_sync(Arithmetic(), scores[group * 2 + 1], query[step], fragments[2], fragments[3]);
  }
}

// acc += weights x values, for a group of 16 keys.
template <class Arithmetic, class T, int PITCH, int OCTETS>
void pv_gemm(float (&acc)[OCTETS][4], const float (*weights)[4], const T (*values)[PITCH], int lane) {
  if constexpr (sizeof(T) == 2) {
    u32 packed[4];
    EACH(i, 4) packed[i] = pack(T(), weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
    EACH(step, OCTETS / 2) {
      u32 fragments[4];
      ldmatrix<true>(fragments, &values[lane % 16][step * 16 + lane / 16 * 8]);
      mma_sync(T(), acc[step * 2], packed, fragments[0], fragments[1]);
      mma_sync(T(), acc[step * 2 + 1], packed, fragments[2], fragments[3]);
    }
  } else {
    // The instruction wants terms four apart. Any order adds up alike, so a thread keeps its two keys.
    EACH(eight, 2) {
      u32 own[4];
      EACH(i, 4) own[i] = __float_as_uint(weights[eight][i % 2 * 2 + i / 2]);
      const T(*rows)[PITCH] = values + eight * 8 + lane % 4 * 2;
      EACH(octet, OCTETS)
        mma_sync(Arithmetic(), acc[octet], own, __float_as_uint(rows[0][octet * 8 + lane / 4]),
                 __float_as_uint(rows[1][octet * 8 + lane / 4]));
    }
  }
}

template <class Arithmetic, int KEY_WIDTH, int VALUE_WIDTH, int WARPS, class T, class Mod>
void attend(Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<T> out, Sizes sizes, Mod mod) {
  constexpr int STEP = 2 * CHUNK<T>;
  constexpr int KEY_STEPS = ceil_div(KEY_WIDTH, STEP), VALUE_STEPS = ceil_div(VALUE_WIDTH, STEP);
  constexpr int TILE = KEY_STEPS + VALUE_STEPS <= 8 ? 64 : KEY_STEPS + VALUE_STEPS <= 16 ? 32 : 16;
  constexpr int ROWS = WARPS * 16, THREADS = WARPS * 32;
  // A chunk of padding puts the rows that ldmatrix reads together in different banks.
  __shared__ alignas(16) T key_tiles[2][TILE][KEY_STEPS * STEP + CHUNK<T>];
  __shared__ alignas(16) T value_tiles[2][TILE][VALUE_STEPS * STEP + CHUNK<T>];

  int blocks = ceil_div(sizes.queries, ROWS), lane = threadIdx.x % 32, pair = lane % 4 * 2;
  int head = blockIdx.x / blocks % sizes.heads, batch = blockIdx.x / blocks / sizes.heads;
  // Later rows see more keys, so their blocks start first.
  int block = Mod::CAUSAL || Mod::HAS_SPANS ? blocks - 1 - blockIdx.x % blocks : blockIdx.x % blocks;
  int block_start = block * ROWS, warp_start = block_start + threadIdx.x / 32 * 16;
  if constexpr (Mod::PACKED) {
    const Sequence own = sizes.enter(batch);
    if (block_start >= own.length) return;
    q = q.packed(own), k = k.packed(own), v = v.packed(own), out = out.packed(own);
  }
  const int queries = sizes.queries, keys = sizes.keys;
  const Span visible = mod.template visible_keys<ROWS>(batch, head, block_start, sizes);
  const int begin = visible.begin / TILE * TILE, end = visible.end;

  auto fetch_keys_and_values = [&](int start) {
    int stage = start / TILE % 2, key_head = head / sizes.heads_per_key;
    fetch_tile<KEY_WIDTH, THREADS>(key_tiles[stage], k.at(batch, key_head, start), k.row_stride,
                                   keys - start);
    fetch_tile<VALUE_WIDTH, THREADS>(value_tiles[stage], v.at(batch, key_head, start), v.row_stride,
                                     keys - start);
    cp_async_commit();
  };
  fetch_keys_and_values(begin);
  const Span plain = mod.plain_keys(batch, head, warp_start, sizes);

  // The queries stay in registers.
  int rows[2];
  EACH(half, 2) rows[half] = min(warp_start + lane / 4 + half * 8, queries - 1);
  u32 query[KEY_STEPS][4];
  EACH(step, KEY_STEPS) EACH(i, 4) {
    int column = step * STEP + i / 2 * CHUNK<T>;
    const T* word = q.at(batch, head, rows[i % 2]) + column + lane % 4 * CHUNK<T> / 4;
    query[step][i] = column < KEY_WIDTH ? word_at(word) : 0;
  }

  float acc[VALUE_STEPS * STEP / 8][4] = {};
  OnlineSoftmax softmax[2];
  for (int start = begin; start < end; start += TILE) {
    cp_async_wait_and_sync<0>();
    if (start + TILE < end) fetch_keys_and_values(start + TILE);
    if (warp_start >= queries) continue;
    int stage = start / TILE % 2;

    float scores[TILE / 8][4] = {};
    qk_gemm<Arithmetic>(scores, query, key_tiles, stage, start, end, lane);

    const bool ragged = Mod::CAUSAL || start + TILE > keys;
    const bool masked = mod.masks_any(plain, start, min(start + TILE, keys));
    EACH(octet, TILE / 8) EACH(i, 4) scores[octet][i] = mod.scaled(scores[octet][i]);
    if (masked) EACH(octet, TILE / 8) EACH(i, 4)
      scores[octet][i] += mod.mask_at(batch, head, rows[i / 2], min(start + octet * 8 + pair + i % 2, keys - 1));

    EACH(half, 2) {
      float new_max = softmax[half].row_max;
      EACH(octet, TILE / 8) EACH(i, 2) {
        int key = start + octet * 8 + pair + i;
        float& score = scores[octet][half * 2 + i];
        if (ragged && (key >= keys || (Mod::CAUSAL && key > rows[half]))) score = -INF;
        new_max = fmaxf(new_max, score);
      }

      // Turn the scores into weights.
      const float correction = softmax[half].rescale(max_across_lanes(new_max));
      EACH(octet, VALUE_STEPS * STEP / 8) EACH(i, 2) acc[octet][half * 2 + i] *= correction;
      EACH(octet, TILE / 8) EACH(i, 2) scores[octet][half * 2 + i] = softmax[half].add(scores[octet][half * 2 + i]);
    }

    EACH(group, TILE / 16) if (start + group * 16 < end)
      pv_gemm<Arithmetic>(acc, &scores[group * 2], &value_tiles[stage][group * 16], lane);
  }

  // Normalise and store.
  EACH(half, 2) {
    const float factor = mod.normaliser(softmax[half].across_quad(), batch, head, rows[half]);
    if (warp_start + lane / 4 + half * 8 < queries) EACH(octet, VALUE_WIDTH / 8) {
      const float results[2] = {acc[octet][half * 2] * factor, acc[octet][half * 2 + 1] * factor};
      store(results, out.at(batch, head, rows[half]) + octet * 8 + pair);
    }
  }
}
