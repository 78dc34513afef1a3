// Up to eight rows times COUNT matrices of weights, each N x K. Reading the weights is all that
// takes time, so they go from memory straight into the registers of mma.sync.
//
//                            K, shared among SPLIT warps
//                     +-------------+-------------+-----  --+
//    tile 0, 8 of N   |   warp 0    |   warp 1    |   ...   |     A warp loads 64 bytes of each
//                     +-------------+-------------+-----  --+     of its eight rows in a step,
//    tile 1           | warp SPLIT  |             |         |     and keeps DEPTH steps in flight.
//                     +-------------+-------------+-----  --+
//
// A lane holds adjacent terms of row `lane / 4`, of the weights and of the input alike. That is not
// mma's order of terms, but a sum needs only the same order in both. The input's registers serve
// as they were loaded: mma takes the odd ones for eight more rows, so one instruction sums the even
// registers' terms in its upper rows, and a second the odd ones' in its lower.
//
// Where tensor cores would round float32 that must be exact, or the GPU has none for the type, each
// lane multiplies its weights with all of the SCALAR_ROWS inputs itself.

template <class Problem, class Tiling, class T, class Weights>
struct Matvec {
  static constexpr int N = Problem::N, K = Problem::K, COUNT = Problem::COUNT;
  static constexpr int WARPS = Tiling::WARPS, SPLIT = Tiling::SPLIT, DEPTH = Tiling::DEPTH;
  static constexpr int LANE = Weights::LANE, PARTS = Weights::PARTS, STEP = 4 * LANE;
  static constexpr int STEPS = ceil_div(ceil_div(K, STEP), SPLIT);  // of one warp
  // Steps whose inputs are loaded together: as many as fit in sixteen fragments.
  static constexpr int AHEAD = DEPTH * PARTS <= 16 ? DEPTH : DEPTH % 2 || PARTS > 8 ? 1 : 2;
  using Terms = typename Weights::Terms;

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int wanted_tile = blockIdx.x * (WARPS / SPLIT) + warp / SPLIT;
  const int tile = min(wanted_tile, N / 8 - 1), first_term = warp % SPLIT * STEPS * STEP + lane % 4 * LANE;
  Weights weights[COUNT];
  Terms arriving[DEPTH][COUNT];

  // This thread's two accumulators are those of `row`, from `column` on.
  int row() const { return lane / 4; }
  int column() const { return tile * 8 + lane % 4 * 2; }

  bool is_inside(int step) const {
    return step < STEPS && (K == STEPS * SPLIT * STEP || first_term + step * STEP < K);
  }

  void fetch(Terms (&slot)[COUNT], int step) const {
    EACH(i, COUNT) slot[i] = is_inside(step) ? weights[i].fetch(step * STEP) : Terms{};
  }

  explicit Matvec(const Weights (&matrices)[COUNT]) {
    EACH(i, COUNT) weights[i] = matrices[i], weights[i].advance(i64(tile * 8 + lane / 4) * K + first_term);
    EACH(step, DEPTH) fetch(arriving[step], step);
  }

  // Writes eight STAGED inputs to shared memory, already in the order of the weights' terms.
  static void stage(const float (&inputs)[8], T* to) {
    if constexpr (sizeof(T) == 2) {
      Fragment f;
      EACH(i, 4) f.lane[i] = pack(T(), inputs[2 * i], inputs[2 * i + 1]);
      *reinterpret_cast<Fragment*>(to) = Weights::reordered(f);
    } else {
      store(inputs, to);
    }
  }

  // Gives whether this thread has got whole accumulators, for the epilogue.
  bool multiply(float (&acc)[COUNT][2], const T* x, int pitch, int rows) {
    if constexpr (Tiling::SCALAR_ROWS > 0) multiply_scalars(acc, x, pitch, rows);
    else multiply_on_tensor_cores(acc, x, pitch, rows);
    if constexpr (SPLIT > 1) add_up_parts(acc);
    return warp % SPLIT == 0 && row() < rows && tile == wanted_tile;
  }

  void multiply_on_tensor_cores(float (&acc)[COUNT][2], const T* x, int pitch, int rows) {
    float partial[COUNT][2][4] = {};
    const Fragment* terms = reinterpret_cast<const Fragment*>(x + row() * pitch + first_term);
    Fragment inputs[AHEAD][PARTS] = {};
    NO_UNROLL for (int start = 0; start < STEPS; start += DEPTH) EACH(group, DEPTH / AHEAD) {
      EACH(at, AHEAD) EACH(part, PARTS) {
        int step = start + group * AHEAD + at;
        if (K % (DEPTH * SPLIT * STEP) && !is_inside(step)) inputs[at][part] = {};
        else if (row() < rows) inputs[at][part] = terms[step * 4 * PARTS + part];
      }
      EACH(at, AHEAD) {
        int slot = group * AHEAD + at;
        EACH(part, PARTS) EACH(i, COUNT) {
          const Fragment w = Weights::part(arriving[slot][i], part);
          const Fragment a = Tiling::STAGED ? inputs[at][part] : Weights::reordered(inputs[at][part]);
          EACH(odd, 2) mma_sync(T(), partial[i][odd], a.lane, w.lane[odd], w.lane[odd + 2]);
        }
        if constexpr (STEPS > DEPTH) fetch(arriving[slot], start + slot + DEPTH);
      }
    }
    EACH(i, COUNT) EACH(j, 2) acc[i][j] = partial[i][0][j] + partial[i][1][2 + j];
  }

  void multiply_scalars(float (&acc)[COUNT][2], const T* x, int pitch, int rows) {
    constexpr int ROWS = Tiling::SCALAR_ROWS, IN_PART = LANE / PARTS;
    float dots[COUNT][ROWS] = {};  // for column `lane / 4`
    NO_UNROLL for (int start = 0; start < STEPS; start += DEPTH) EACH(slot, DEPTH) {
      if (is_inside(start + slot)) EACH(part, PARTS) {
        float w[COUNT][IN_PART], inputs[IN_PART];
        EACH(i, COUNT) {
          const Fragment terms = Weights::part(arriving[slot][i], part);
          load(w[i], reinterpret_cast<const T*>(&terms));
        }
        EACH(r, ROWS) if (r < rows) {
          load(inputs, x + r * pitch + first_term + (start + slot) * STEP + part * IN_PART);
          EACH(i, COUNT) EACH(term, IN_PART) dots[i][r] += w[i][term] * inputs[term];
        }
      }
      if constexpr (STEPS > DEPTH) fetch(arriving[slot], start + slot + DEPTH);
    }
    EACH(i, COUNT) EACH(r, ROWS) {
      EACH(bit, 2) dots[i][r] += __shfl_xor_sync(~0u, dots[i][r], 1 << bit);
      EACH(j, 2) {
        const float sum = __shfl_sync(~0u, dots[i][r], (lane % 4 * 2 + j) * 4);
        if (r == 0 || r == row()) acc[i][j] = sum;
      }
    }
  }

  void add_up_parts(float (&acc)[COUNT][2]) const {
    __shared__ float parts[WARPS][COUNT][2][32];
    EACH(i, COUNT) EACH(j, 2) parts[warp][i][j][lane] = acc[i][j];
    __syncthreads();
    if (warp % SPLIT == 0)
      EACH(other, SPLIT - 1) EACH(i, COUNT) EACH(j, 2) acc[i][j] += parts[warp + 1 + other][i][j][lane];
  }
};
