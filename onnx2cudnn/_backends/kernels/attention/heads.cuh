// How attention's kernels read their operands and masks.

// A [batch, head, row, column] tensor whose columns are adjacent.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride, head_stride, row_stride;
  T* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// One register of a fragment: a float, or two adjacent 16-bit values.
template <class T>
u32 word_at(const T* first) { return *reinterpret_cast<const u32*>(first); }

constexpr float HIDDEN = -0x1p120f;  // in a mask, a key with no weight

enum class Mask { none, dense, with_spans };

// For COUNT rows from `first` on: the leading keys that none of them masks, and those that any sees.
// Tuning fills the spans with noise, so they are kept within the keys.
template <int COUNT>
int2 common_span(Heads<const int> spans, int batch, int head, int first, int queries, u32 keys) {
  u32 plain = keys, end = 1;
  for (int row = threadIdx.x % 32; row < COUNT; row += 32) {
    const int* span = spans.at(batch, head, min(first + row, queries - 1));
    plain = min(plain, u32(span[0])), end = max(end, min(u32(span[1]), keys));
  }
  return {int(__reduce_min_sync(~0u, plain)), int(__reduce_max_sync(~0u, end))};
}
