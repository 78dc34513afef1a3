// As `RowsForMma`, for a warpgroup, whose tensor cores read the rows themselves at twice the rate of mma.sync.
// They take eight terms of a row from 16 bytes, where a quad holds them as one word of each lane.
template <class Tiling, class T, int WIDE>
struct RowsForWgmma {
  static constexpr int ROWS = Tiling::ROWS;
  struct { u32 words[4][ROWS][4], padding[4]; } groups[WIDE / 4];

  void put(int row, int group, int lane, const Fragment& terms) { EACH(word, 4) groups[group].words[word][row][lane] = terms.lane[word]; }
  static void publish() { tma_store_fence(); }

  // The other warpgroup unpacks its weights meanwhile.
  template <int>
  void multiply(float (&acc)[2][ROWS / 8][4], u32 (&w)[2][2][4], int group) const {
    const u64 rows = matrix_descriptor<16, 128, 16 * ROWS>(shared_address(&groups[group]));
    EACH(i, 16) ASM("" : "+r"(w[i / 8][i / 4 % 2][i % 4]) :);  // written before wgmma's fence, not after
    wgmma_fence();
    EACH(half, 2) EACH(pair, 2)
      Tiling::wgmma(reinterpret_cast<float (&)[ROWS / 2]>(acc[pair]), w[half][pair], advanced(rows, half * 32 * ROWS));
    wgmma_commit();
    wgmma_wait<0>();
    EACH(pair, 2) EACH(tile, ROWS / 8) fence_operands(acc[pair][tile]);
  }
};
