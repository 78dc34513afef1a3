// How attention's kernels read their operands.

// Where tokens are packed, those of one batch row: how many slots they have moved, and their number.
struct Sequence {
  int shift, length;
};

// A [batch, head, row, column] tensor whose columns are adjacent.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride, head_stride, row_stride;
  T* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
  Heads packed(Sequence sequence) const {
    return {data + sequence.shift * row_stride, batch_stride, head_stride, row_stride};
  }
};

struct Sizes {
  int heads, heads_per_key, queries, keys;
  const int* sequences;  // for each batch row its first slot and its length, if tokens are packed
  int mask_keys = keys;  // which packing leaves as they are

  // Narrows the sizes to one batch row's. Any large numbers, such as autotuning's noise, stand for a full row.
  Sequence enter(int batch) {
    const u32 home = batch * keys, start = min(u32(sequences[2 * batch]), home);
    queries = keys = min(u32(sequences[2 * batch + 1]), u32(keys));
    return {int(start - home), keys};
  }
};

// Over all lanes of a warp, which is one instruction from Ampere on.
#if __CUDA_ARCH__ >= 800
#define OVER_WARP(name, combined) inline u32 warp_##name(u32 x) { return __reduce_##name##_sync(~0u, x); }
#else
#define OVER_WARP(name, combined)                       \
  inline u32 warp_##name(u32 x) {                       \
    EACH(bit, 5) {                                      \
      const u32 y = __shfl_xor_sync(~0u, x, 1 << bit);  \
      x = combined;                                     \
    }                                                   \
    return x;                                           \
  }
#endif
OVER_WARP(min, min(x, y))
OVER_WARP(max, max(x, y))
OVER_WARP(add, x + y)

// One register of a fragment: a float, or two adjacent 16-bit values.
template <class T>
u32 word_at(const T* first) { return *reinterpret_cast<const u32*>(first); }

constexpr int LEVEL = 1;  // as `ops.KeySpans` has it
constexpr float HIDDEN = -0x1p120f;  // in a mask that is prepared for cuDNN, a key with no weight
