// One warp scans one row of a mask.
//
//    0 0 0 0 0 -2 0 -1 hidden hidden hidden
//              ^       ^
//              plain   end

inline void find_spans(Heads<const float> mask, Heads<int> spans, int batches, int heads, int rows,
                       int keys, float weightless) {
  int lane = threadIdx.x % 32, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  int row = warp % rows, head = warp / rows % heads, batch = warp / rows / heads;
  if (batch >= batches) return;
  int plain = keys, end = 0;
  for (int key = lane; key < keys; key += 32) {
    float bias = mask.at(batch, head, row)[key];
    if (bias != 0) plain = min(plain, key);
    if (!(bias <= weightless)) end = key + 1;
  }
  plain = __reduce_min_sync(~0u, plain), end = __reduce_max_sync(~0u, end);
  if (lane < 2) spans.at(batch, head, row)[lane] = lane == 0 ? plain : end ? end : keys;
}
