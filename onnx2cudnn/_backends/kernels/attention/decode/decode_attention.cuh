// Flash-Decoding: attention for one query, in which the heads that share keys read them once.
//
//                 the keys of one head, among SPLIT blocks
//               +-------------------------+-----------------------+--  --+
//     warp 0    | 0 |   | n |   |         |                       |      |
//     warp 1    |   | 1 |   |n+1|         |        block 1        | ...  |
//     ...       |         block 0         |                       |      |
//               +-------------------------+-----------------------+--  --+
//
// `walk`, from by_mma.cuh or by_teams.cuh, leaves a partial result for each warp. Those merge within a
// block, and then among blocks: in block 0 of their cluster or, on a GPU that has none, in a second kernel.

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
  constexpr int WARPS = Form::WARPS, HEADS = Form::HEADS, SPLIT = Form::SPLIT, WIDTH = Form::VALUE_WIDTH;
  __shared__ WarpParts<Form> warps;

  const int part = blockIdx.x % SPLIT, group = blockIdx.x / SPLIT, first_head = group * HEADS % sizes.heads;
  const int batch = group * HEADS / sizes.heads, key_head = first_head / sizes.heads_per_key;
  const int each = ceil_div(sizes.keys, SPLIT), begin = part * each, end = min(sizes.keys, begin + each);

  if constexpr (Form::CLUSTERED) cluster_arrive_at_start();
  if (const int key = begin + threadIdx.x; key < end) {
    constexpr int LINE = 128 / sizeof(T);
    EACH(line, ceil_div(Form::KEY_WIDTH, LINE)) k.prefetch(batch, key_head, key, line * LINE);
    EACH(line, ceil_div(WIDTH, LINE)) v.prefetch(batch, key_head, key, line * LINE);
  }
  await_predecessor();
  walk<Form>(warps, q, k, v, mod, {batch, first_head, key_head, begin, end});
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
