// One warp scans one row of a mask.
//
//    hidden hidden -1 0 0 0 0 0 -2 hidden -1 hidden hidden
//                    |- plain -|
//                 |------- visible -------|

// The keys from the first to the last that it has been given, as `ops.KeySpans` writes them.
struct Hull {
  int from_first = 0, from_last = 0;

  void take(int key, int keys) { from_first = key + 1, from_last = max(from_last, keys - key); }
  void across_warp() { from_first = warp_max(from_first), from_last = warp_max(from_last); }
};

template <class MaskFunction>
void find_spans(MaskFunction mask, Heads<int> spans, int batches, int heads, int rows, int keys, float weightless) {
  const int lane = threadIdx.x % 32, warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int row = warp % rows, head = warp / rows % heads, batch = warp / rows / heads;
  if (batch >= batches) return;

  Hull plain, visible;
  int zeros = 0;
  float highest = -INF, first[1];
  mask(first, batch, head, row, 0);
  bool is_level = first[0] != 0;
  _Pragma("unroll 8") for (int key = lane; key < keys; key += 32) {
    float bias[1];
    mask(bias, batch, head, row, key);
    if (bias[0] == 0) plain.take(key, keys), ++zeros;
    if (!(bias[0] <= weightless)) visible.take(key, keys);
    highest = fmaxf(highest, bias[0]), is_level &= bias[0] == first[0];
  }
  plain.across_warp(), visible.across_warp();
  if (warp_add(zeros) != plain.from_first + plain.from_last - keys) plain = {};
  if (__all_sync(~0u, is_level)) plain = {0, LEVEL};
  if (__any_sync(~0u, highest > -INF) && !visible.from_first) visible = {keys, keys};

  const int found[4] = {plain.from_first, plain.from_last, visible.from_first, visible.from_last};
  if (lane == 0) store(found, spans.at(batch, head, row), 1);
}
