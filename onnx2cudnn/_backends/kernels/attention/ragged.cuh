// Moves boxes of one head with TMA, where a tensor's sizes are known only at run time.
//
// A tensor map is fixed, and so has the most rows that a head can have. The true rows are addressed as
// the last of those, so that TMA gives zeros past their end, and stores nothing there. The map's third
// axis has a stride of 16 bytes, and shifts those rows to wherever the head lies.
//
//                 0            first_row              most rows
//    coordinate   |    unused     |    the head's rows    |  out of bounds

struct RaggedHeads {
  const TensorMap& map;
  int first_row;
  int start, batch_stride, head_stride, row_stride;  // along the third axis

  // From rows that are all `keys` long, to one packed sequence.
  void pack(Sequence sequence, int keys) {
    first_row += keys - sequence.length, start += (sequence.shift + sequence.length - keys) * row_stride;
  }

  int shift(int batch, int head) const { return start + batch * batch_stride + head * head_stride; }

  void load(u32 to, Barrier done, int batch, int head, int row, int column) const {
    tma_load(to, map, done, column, first_row + row, shift(batch, head));
  }

  void store(u32 from, int batch, int head, int row, int column) const {
    tma_store(from, map, column, first_row + row, shift(batch, head));
  }
};
