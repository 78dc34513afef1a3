// Attention for one query. It reads each key and value once, so it needs no tensor cores.
//
//                       the keys of one head, among the SPLIT blocks of a cluster
//                     +-----------------------+-----------------------+--  --+
//    TEAM threads     | 0 |   | n |   |       |                       |      |
//    TEAM threads     |   | 1 |   |n+1|       |        block 1        | ...  |
//    ...              |        block 0        |                       |      |
//                     +-----------------------+-----------------------+--  --+
//
// A team takes DEPTH keys at a time, eight columns to a thread, for HEADS queries that share them.
// It keeps an online softmax. Those merge within a warp, within a block, and then in block 0.

// A softmax over some of the keys: its highest score, and weights and sums that are relative to it.
struct Partial {
  float peak = -3e38f, total = 0, sums[8] = {};

  // Makes `highest` the peak.
  void rescale(float highest) {
    float shrink = exp2_approx((peak - highest) * LOG2_E);
    peak = highest, total *= shrink;
    EACH(i, 8) sums[i] *= shrink;
  }

  template <int TEAM>
  void merge_within_warp() {
    float highest = peak;
    UNROLL for (int gap = TEAM; gap < 32; gap *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, gap));
    rescale(highest);
    UNROLL for (int gap = TEAM; gap < 32; gap *= 2) {
      total += __shfl_xor_sync(~0u, total, gap);
      EACH(i, 8) sums[i] += __shfl_xor_sync(~0u, sums[i], gap);
    }
  }
};

// The partial softmaxes of several warps or blocks, in shared memory.
template <int PARTS, int HEADS, int WIDTH>
struct Parts {
  float peak[PARTS][HEADS], total[PARTS][HEADS], sums[PARTS][HEADS][WIDTH];

  struct Merged { float peak, total, sum; };

  Merged merged(int head, int column) const {
    Merged all = {peak[0][head], 0, 0};
    EACH(part, PARTS) all.peak = fmaxf(all.peak, peak[part][head]);
    EACH(part, PARTS) {
      float shrink = exp2_approx((peak[part][head] - all.peak) * LOG2_E);
      all.total += total[part][head] * shrink, all.sum += sums[part][head][column] * shrink;
    }
    return all;
  }
};

template <class T>
T* in_first_block(T* shared) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, 0;" : "+l"(shared));
#endif
  return shared;
}

template <class T>
Vector<T, 8> eight_at(const T* first, bool present) {
  return present ? *reinterpret_cast<const Vector<T, 8>*>(first) : Vector<T, 8>{};
}

template <class Form, EmptyRows EMPTY, class T>
void attend_one_query(Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<const float> mask,
                      Heads<T> out, int heads, int heads_per_key, int keys, float scale) {
  constexpr int TEAM = Form::TEAM, WARPS = Form::WARPS, DEPTH = Form::DEPTH, HEADS = Form::HEADS;
  constexpr int SPLIT = Form::SPLIT, WIDTH = Form::VALUE_WIDTH, TEAMS = WARPS * 32 / TEAM;
  __shared__ Parts<WARPS, HEADS, WIDTH> warps;
  __shared__ Parts<SPLIT, HEADS, WIDTH> blocks;

  int part = blockIdx.x % SPLIT, first_head = blockIdx.x / SPLIT * HEADS % heads;
  int batch = blockIdx.x / SPLIT * HEADS / heads, key_head = first_head / heads_per_key;
  int team = threadIdx.x / TEAM, column = threadIdx.x % TEAM * 8;
  int share = (keys + SPLIT - 1) / SPLIT, begin = part * share, end = min(keys, begin + share);
  bool has_key = column < Form::KEY_WIDTH, has_value = column < WIDTH;

  // A block's shared memory can be written only once that block has started.
  if constexpr (SPLIT > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  // All rows but the newest are final, and can be on their way to L2 while the kernel ahead runs.
  EACH(i, DEPTH) if (int key = begin + team + i * TEAMS; key < end && column * sizeof(T) % 128 == 0) {
    if (has_key) asm volatile("prefetch.global.L2 [%0];" ::"l"(k.at(batch, key_head, key) + column));
    if (has_value) asm volatile("prefetch.global.L2 [%0];" ::"l"(v.at(batch, key_head, key) + column));
  }
  await_predecessor();

  Vector<T, 8> query[HEADS];
  EACH(head, HEADS) query[head] = eight_at(q.at(batch, first_head + head, 0) + column, has_key);
  Partial partials[HEADS];
  for (int start = begin; start < end; start += DEPTH * TEAMS) {
    // Load.
    Vector<T, 8> key_rows[DEPTH], value_rows[DEPTH];
    float scores[HEADS][DEPTH];
    EACH(i, DEPTH) {
      int key = start + team + i * TEAMS;
      key_rows[i] = eight_at(k.at(batch, key_head, key) + column, key < end && has_key);
      value_rows[i] = eight_at(v.at(batch, key_head, key) + column, key < end && has_value);
      EACH(head, HEADS)
        scores[head][i] = key >= end ? -INF : Form::MASKED ? mask.at(batch, first_head + head, 0)[key] : 0;
    }
    EACH(head, HEADS) {
      // Score.
      Partial& partial = partials[head];
      float highest = partial.peak;
      EACH(i, DEPTH) {
        float product = 0;
        EACH(j, 8) product += float(query[head].lane[j]) * float(key_rows[i].lane[j]);
        UNROLL for (int gap = 1; gap < TEAM; gap *= 2) product += __shfl_xor_sync(~0u, product, gap);
        highest = fmaxf(highest, scores[head][i] += product * scale);
      }
      // Weigh.
      partial.rescale(highest);
      EACH(i, DEPTH) {
        float weight = exp2_approx((scores[head][i] - highest) * LOG2_E);
        partial.total += weight;
        EACH(j, 8) partial.sums[j] += weight * float(value_rows[i].lane[j]);
      }
    }
  }

  // Merge the block's teams.
  EACH(head, HEADS) {
    Partial& partial = partials[head];
    partial.merge_within_warp<TEAM>();
    if (int warp = threadIdx.x / 32; threadIdx.x % 32 < TEAM && has_value) {
      if (column == 0) warps.peak[warp][head] = partial.peak, warps.total[warp][head] = partial.total;
      EACH(j, 8) warps.sums[warp][head][column + j] = partial.sums[j];
    }
  }
  __syncthreads();

  auto store_merged = [&](const auto& parts) {
    for (int at = threadIdx.x; at < HEADS * WIDTH; at += WARPS * 32) {
      auto [peak, total, sum] = parts.merged(at / WIDTH, at % WIDTH);
      out.at(batch, first_head + at / WIDTH, 0)[at % WIDTH] = T(sum * row_factor<EMPTY>(total, peak));
    }
  };
  if constexpr (SPLIT == 1) {
    store_merged(warps);
  } else {
    // Merge the cluster's blocks.
    asm volatile("barrier.cluster.wait;" ::: "memory");
    auto* gathered = in_first_block(&blocks);
    for (int at = threadIdx.x; at < HEADS * WIDTH; at += WARPS * 32) {
      int head = at / WIDTH;
      auto [peak, total, sum] = warps.merged(head, at % WIDTH);
      gathered->sums[part][head][at % WIDTH] = sum;
      if (at % WIDTH == 0) gathered->peak[part][head] = peak, gathered->total[part][head] = total;
    }
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
    if (part == 0) store_merged(blocks);
  }
}
