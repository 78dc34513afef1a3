// Writes zeros for queries that see no key. One warp checks one row of the mask.
template <class T>
void fill_empty_rows(Heads<const float> mask, Heads<T> out, int mask_batches, int mask_heads,
                     int mask_rows, int batches, int heads, int queries, int keys, int width) {
  int lane = threadIdx.x % 32, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  int mask_row = warp % mask_rows, mask_head = warp / mask_rows % mask_heads;
  int mask_batch = warp / mask_rows / mask_heads;
  if (mask_batch >= mask_batches) return;

  for (int start = 0; start < keys; start += 32) {
    int key = start + lane;
    bool visible = key < keys && mask.at(mask_batch, mask_head, mask_row)[key] != HIDDEN;
    if (__any_sync(~0u, visible)) return;
  }

  // The row hides every key, from all the queries that it is broadcast to.
  for (int batch = mask_batch; batch < batches; batch += mask_batches)
    for (int head = mask_head; head < heads; head += mask_heads)
      for (int row = mask_row; row < queries; row += mask_rows)
        for (int column = lane; column < width; column += 32)
          out.at(batch, head, row)[column] = T(0.f);
}
