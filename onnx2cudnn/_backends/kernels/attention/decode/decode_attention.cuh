// Flash-Decoding: attention for one query. It reads each key and value once, so it needs no tensor cores.
//
//                       the keys of one head, among SPLIT blocks
//                     +-----------------------+-----------------------+--  --+
//    TEAM threads     | 0 |   | n |   |       |                       |      |
//    TEAM threads     |   | 1 |   |n+1|       |        block 1        | ...  |
//    ...              |        block 0        |                       |      |
//                     +-----------------------+-----------------------+--  --+
//
// A team takes DEPTH keys at a time, eight columns to a thread, for HEADS queries that share them.
// It keeps an online softmax. Those merge within a warp, within a block, and then among blocks:
// in block 0 of their cluster or, on a GPU that has none, in a second kernel.

// Attention over some of the keys, with this thread's eight columns of its accumulator.
struct Partial : OnlineSoftmax {
  float acc[8] = {};

  void rescale_all(float new_max) {
    const float correction = rescale(new_max);
    EACH(i, 8) acc[i] *= correction;
  }

  template <int TEAM>
  void merge_within_warp() {
    rescale_all(max_across_lanes<TEAM, 32>(row_max));
    row_sum = sum_across_lanes<TEAM, 32>(row_sum);
    EACH(i, 8) acc[i] = sum_across_lanes<TEAM, 32>(acc[i]);
  }
};

// The partial results of several warps or blocks, in shared memory.
template <int PARTS, int HEADS, int WIDTH>
struct Parts {
  float row_max[PARTS][HEADS], row_sum[PARTS][HEADS], acc[PARTS][HEADS][WIDTH];

  struct Merged { OnlineSoftmax softmax; float acc; };

  void set(int part, int head, const OnlineSoftmax& softmax) {
    row_max[part][head] = softmax.row_max, row_sum[part][head] = softmax.row_sum;
  }

  Merged merged(int head, int column) const {
    Merged all = {{row_max[0][head]}, 0};
    EACH(part, PARTS) all.softmax.row_max = fmaxf(all.softmax.row_max, row_max[part][head]);
    EACH(part, PARTS) {
      const float correction = all.softmax.weight_of(row_max[part][head]);
      all.softmax.count(row_sum[part][head] * correction);
      all.acc += acc[part][head][column] * correction;
    }
    return all;
  }
};

template <class Form>
using BlockParts = Parts<Form::SPLIT, Form::HEADS, Form::VALUE_WIDTH>;

// Merges the parts of one group of HEADS heads, which are counted through all batch rows.
template <int PARTS, int HEADS, int WIDTH, class T, class Mod>
void store_merged(const Parts<PARTS, HEADS, WIDTH>& parts, int group, Heads<T> out, const Sizes& sizes, const Mod& mod) {
  for (int at = threadIdx.x; at < HEADS * WIDTH; at += blockDim.x) {
    const auto [softmax, acc] = parts.merged(at / WIDTH, at % WIDTH);
    const int batch = group * HEADS / sizes.heads, head = group * HEADS % sizes.heads + at / WIDTH;
    out.at(batch, head, 0)[at % WIDTH] = T(acc * mod.normaliser(softmax, batch, head, 0));
  }
}

// Without a cluster, blocks leave their parts in `spilled`.
template <class Form, class T, class Keys, class Values, class Mod>
void attend_one_query(Heads<const T> q, Keys k, Values v, Heads<T> out, Sizes sizes, Mod mod,
                      BlockParts<Form>* spilled = nullptr) {
  const int heads = sizes.heads, keys = sizes.keys;
  constexpr int TEAM = Form::TEAM, WARPS = Form::WARPS, DEPTH = Form::DEPTH, HEADS = Form::HEADS;
  constexpr int SPLIT = Form::SPLIT, WIDTH = Form::VALUE_WIDTH, TEAMS = WARPS * 32 / TEAM;
  __shared__ Parts<WARPS, HEADS, WIDTH> warps;

  int part = blockIdx.x % SPLIT, group = blockIdx.x / SPLIT, first_head = group * HEADS % heads;
  int batch = group * HEADS / heads, key_head = first_head / sizes.heads_per_key;
  int team = threadIdx.x / TEAM, column = threadIdx.x % TEAM * 8;
  int share = (keys + SPLIT - 1) / SPLIT, begin = part * share, end = min(keys, begin + share);
  bool has_key = column < Form::KEY_WIDTH, has_value = column < WIDTH;

  if constexpr (Form::CLUSTERED) cluster_arrive_at_start();
  EACH(i, DEPTH) if (int key = begin + team + i * TEAMS; key < end && column * sizeof(T) % 128 == 0) {
    if (has_key) k.prefetch(batch, key_head, key, column);
    if (has_value) v.prefetch(batch, key_head, key, column);
  }
  await_predecessor();

  const auto own_keys = k.of(batch, key_head, column, has_key);
  const auto own_values = v.of(batch, key_head, column, has_value);
  Vector<T, 8> query[HEADS];
  EACH(head, HEADS) query[head] = eight_at(q.at(batch, first_head + head, 0) + column, has_key);
  Partial partials[HEADS];
  for (int start = begin; start < end; start += DEPTH * TEAMS) {
    // Load.
    Vector<T, 8> key_rows[DEPTH], value_rows[DEPTH];
    float scores[HEADS][DEPTH];
    int places[DEPTH][2];
    EACH(i, DEPTH) {
      int key = start + team + i * TEAMS;
      places[i][0] = own_keys.locate(key, key < end), places[i][1] = own_values.locate(key, key < end);
    }
    EACH(i, DEPTH) {
      int key = start + team + i * TEAMS;
      key_rows[i] = own_keys.load(key, places[i][0], key < end);
      value_rows[i] = own_values.load(key, places[i][1], key < end);
      EACH(head, HEADS)
        scores[head][i] = key >= end ? -INF : mod.mask_at(batch, first_head + head, 0, key);
    }
    EACH(head, HEADS) {
      // Score.
      Partial& partial = partials[head];
      float new_max = partial.row_max;
      EACH(i, DEPTH) {
        float product = 0;
        EACH(j, 8) product += float(query[head].lane[j]) * float(key_rows[i].lane[j]);
        scores[head][i] += mod.scaled(sum_across_lanes<1, TEAM>(product));
        new_max = fmaxf(new_max, scores[head][i]);
      }
      // Weigh.
      partial.rescale_all(new_max);
      EACH(i, DEPTH) {
        const float weight = partial.add(scores[head][i]);
        EACH(j, 8) partial.acc[j] += weight * float(value_rows[i].lane[j]);
      }
    }
  }

  // Merge the block's teams.
  EACH(head, HEADS) {
    Partial& partial = partials[head];
    partial.merge_within_warp<TEAM>();
    if (int warp = threadIdx.x / 32; threadIdx.x % 32 < TEAM && has_value) {
      if (column == 0) warps.set(warp, head, partial);
      EACH(j, 8) warps.acc[warp][head][column + j] = partial.acc[j];
    }
  }
  __syncthreads();

  auto hand_to = [&](BlockParts<Form>* gathered) {
    for (int at = threadIdx.x; at < HEADS * WIDTH; at += WARPS * 32) {
      int head = at / WIDTH;
      const auto [softmax, acc] = warps.merged(head, at % WIDTH);
      gathered->acc[part][head][at % WIDTH] = acc;
      if (at % WIDTH == 0) gathered->set(part, head, softmax);
    }
  };
  if constexpr (Form::CLUSTERED) {
    __shared__ BlockParts<Form> blocks;
    cluster_wait();
    hand_to(in_block(&blocks, 0));
    cluster_arrive(), cluster_wait();
    if (part == 0) store_merged(blocks, group, out, sizes, mod);
  } else if constexpr (SPLIT > 1) {
    hand_to(spilled + group);
  } else {
    store_merged(warps, group, out, sizes, mod);
  }
}
