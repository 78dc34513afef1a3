// A chunk of ROWS rows in shared memory, each WIDE fragments long, from which every lane loads its own.
// A group is four fragments of a row: one for each lane of a quad.
template <class Tiling, class T, int WIDE>
struct RowsForMma {
  static constexpr int ROWS = Tiling::ROWS;
  Fragment at[ROWS][WIDE + 4];  // the padding keeps neighbouring rows in different banks

  void put(int row, int group, int lane, const Fragment& terms) { at[row][4 * group + lane] = terms; }
  const Fragment& get(int row, int group) const { return at[row][4 * group + threadIdx.x % 4]; }
  static void publish() {}

  // Takes the first TILES of eight rows.
  template <int TILES>
  void multiply(float (&acc)[2][ROWS / 8][4], const u32 (&w)[2][2][4], int group) const {
    EACH(tile, TILES) {
      const Fragment b = get(tile * 8 + threadIdx.x % 32 / 4, group);
      EACH(half, 2) EACH(pair, 2) mma_sync(T(), acc[pair][tile], w[half][pair], b.lane[2 * half], b.lane[2 * half + 1]);
    }
  }
};
