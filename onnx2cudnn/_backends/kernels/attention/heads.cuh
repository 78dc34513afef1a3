// How attention's kernels read their operands.

// A [batch, head, row, column] tensor whose columns are adjacent.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride, head_stride, row_stride;
  T* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

struct Sizes {
  int heads, heads_per_key, queries, keys;
};

// One register of a fragment: a float, or two adjacent 16-bit values.
template <class T>
u32 word_at(const T* first) { return *reinterpret_cast<const u32*>(first); }

constexpr float HIDDEN = -0x1p120f;  // in a mask that is prepared for cuDNN, a key with no weight
