// Tiles of up to 64 rows times COUNT matrices of weights, each N x K, which may be packed or be an expert's.
// As in matvec.cuh, weights go from memory straight into the registers of an MMA. Here they are its first
// operand, and the rows, which all warps share, pass through shared memory a CHUNK of terms at a time.
//
//                           a chunk: SLICES x SPAN terms
//                          +-----------+-----------+--  --+     A lane holds four columns: adjacent ones, or
//    32 / COUNT columns    |  warp 0   |warp ACROSS|  ... |     two of each matrix. It keeps AHEAD chunks of
//                          +-----------+-----------+--  --+     their weights in flight.
//    ... ACROSS times      |  warp 1   |           |      |
//                          +-----------+-----------+--  --+     The SPLIT blocks of a cluster each take some chunks.
//
// All partial sums meet in shared memory, from where the epilogue takes them in the order of the result.

template <class Problem, class Tiling, class T, class Weights, template <class, class, int> class Rows>
struct TiledMatvec {
  static constexpr int N = Problem::N, K = Problem::K, COUNT = Problem::COUNT;
  static constexpr int ROWS = Tiling::ROWS, ACROSS = Tiling::ACROSS, SLICES = Tiling::SLICES, SPLIT = Tiling::SPLIT;
  static constexpr int SPAN = Tiling::SPAN, AHEAD = Tiling::AHEAD, CHUNKS = Tiling::CHUNKS;
  static constexpr int THREADS = 32 * ACROSS * SLICES, OWN = 4 / COUNT, COLUMNS = ACROSS * 8 * OWN;
  static constexpr int LANE = Weights::LANE, PARTS = Weights::PARTS, STEP = 4 * LANE, STEPS = SPAN / STEP;
  static constexpr int CHUNK = SLICES * SPAN, IN_PART = LANE / PARTS, WIDE = CHUNK / IN_PART;
  static constexpr int COPIES = ceil_div(ROWS * WIDE, THREADS);
  static constexpr bool IS_EVEN = K == SPLIT * CHUNKS * CHUNK;
  using Terms = typename Weights::Terms;
  using Staged = Rows<Tiling, T, WIDE>;
  using Partials = float[SLICES][COUNT][ROWS][COLUMNS + 4];  // padded, against bank conflicts

  char* const shared;
  const int first_column;
  const int lane = threadIdx.x % 32, slice = threadIdx.x / 32 / ACROSS, rank = blockIdx.x % SPLIT;
  const int own_column = (threadIdx.x / 32 % ACROSS * 8 + lane / 4) * OWN;
  const int first_term = rank * CHUNKS * CHUNK, own_term = first_term + slice * SPAN + lane % 4 * LANE;
  Weights weights[4];
  Terms arriving[AHEAD][STEPS][4];
  int sources[COPIES];  // the row of the input that each of this thread's copies comes from, or -1 for zeros

  void fetch(Terms (&slot)[4], int chunk, int step) const {
    const int term = chunk * CHUNK + step * STEP;
    const bool is_inside = chunk < CHUNKS && (IS_EVEN || own_term + term < K);
    EACH(i, 4) slot[i] = is_inside ? weights[i].fetch(term) : Terms{};
  }

  // Takes the matrices numbered `matrix` in their stacks.
  void start(const Weights (&stacks)[COUNT], i64 matrix) {
    EACH(i, 4) {
      weights[i] = stacks[i / OWN];
      weights[i].advance((matrix * N + min(first_column + own_column + i % OWN, N - 1)) * K + own_term);
    }
    EACH(chunk, AHEAD) EACH(step, STEPS) fetch(arriving[chunk][step], chunk, step);
  }

  void load_rows(Fragment (&held)[COPIES], const T* x, int pitch, int chunk) const {
    EACH(i, COPIES) {
      const int at = i * THREADS + threadIdx.x, term = first_term + chunk * CHUNK + at % WIDE * IN_PART;
      const bool is_inside = sources[i] >= 0 && (IS_EVEN || term < K);
      held[i] = is_inside ? *reinterpret_cast<const Fragment*>(x + i64(sources[i]) * pitch + term) : Fragment{};
    }
  }

  Staged& staged() const { return *reinterpret_cast<Staged*>(shared); }

  // The same part of the four lanes of a quad makes a group.
  void stage_rows(const Fragment (&held)[COPIES]) const {
    EACH(i, COPIES) if (const int at = i * THREADS + threadIdx.x, piece = at % WIDE; at < ROWS * WIDE)
      staged().put(at / WIDE, piece / (4 * PARTS) * PARTS + piece % PARTS, piece / PARTS % 4, Weights::reordered(held[i]));
    Staged::publish();
  }

  // Calls `multiply(w, group)` with each part of this lane's weights, and the group of a staged row that has its terms.
  template <class Multiply>
  void over_terms(const T* x, int pitch, Multiply multiply) {
    Fragment held[COPIES];
    load_rows(held, x, pitch, 0);
    NO_UNROLL for (int first = 0; first < CHUNKS; first += AHEAD) EACH(slot, AHEAD) if (const int chunk = first + slot; chunk < CHUNKS) {
      stage_rows(held);
      __syncthreads();
      if (chunk + 1 < CHUNKS) load_rows(held, x, pitch, chunk + 1);
      EACH(step, STEPS) {
        EACH(part, PARTS) {
          Fragment w[4];
          EACH(i, 4) w[i] = Weights::part(arriving[slot][step][i], part);
          multiply(w, (slice * STEPS + step) * PARTS + part);
        }
        if constexpr (CHUNKS > AHEAD) fetch(arriving[slot][step], chunk + AHEAD, step);
      }
      __syncthreads();
    }
  }

  float& partial(int i, int row) const {
    return (*reinterpret_cast<Partials*>(shared))[slice][i / OWN][row][own_column + i % OWN];
  }

  // Takes the first TILES of eight rows. Any others are zeros.
  template <int TILES>
  void multiply_on_tensor_cores(const T* x, int pitch) {
    float acc[2][ROWS / 8][4] = {};
    over_terms(x, pitch, [&](const Fragment (&w)[4], int group) {
      u32 operands[2][2][4];  // by the half of the terms, and the pair of columns
      EACH(half, 2) EACH(pair, 2) EACH(i, 4) operands[half][pair][i] = w[2 * pair + i % 2].lane[2 * half + i / 2];
      staged().template multiply<TILES>(acc, operands, group);
    });
    EACH(tile, ROWS / 8) EACH(i, 4) EACH(r, 2) partial(i, tile * 8 + lane % 4 * 2 + r) = acc[i / 2][tile][i % 2 * 2 + r];
  }

  // For exact float32, and for what this GPU's tensor cores do not take.
  void multiply_scalars(const T* x, int pitch) {
    float dots[ROWS][4] = {};
    over_terms(x, pitch, [&](const Fragment (&w)[4], int group) {
      float terms[4][IN_PART], inputs[IN_PART];
      EACH(i, 4) load(terms[i], reinterpret_cast<const T*>(&w[i]));
      EACH(row, ROWS) {
        load(inputs, reinterpret_cast<const T*>(&staged().get(row, group)));
        EACH(i, 4) EACH(term, IN_PART) dots[row][i] += terms[i][term] * inputs[term];
      }
    });
    EACH(row, ROWS) EACH(i, 4) {
      EACH(bit, 2) dots[row][i] += __shfl_xor_sync(~0u, dots[row][i], 1 << bit);
      if (lane % 4 == 0) partial(i, row) = dots[row][i];
    }
  }

  // Gathered rows are SPARSE: a block of an expert's is seldom much more than half full.
  static constexpr int FEW = ceil_div(5 * ROWS, 64);

  bool are_few() const {
    bool has_later = false;
    EACH(i, COPIES) has_later |= sources[i] >= 0 && (i * THREADS + threadIdx.x) / WIDE >= 8 * FEW;
    return !__syncthreads_or(has_later);
  }

  // `source_of(row)` gives a row's place in `x`.
  // `epilogue(row, column, sums)` takes four adjacent sums of each matrix. With no `has_weights`, those are zeros.
  template <class Source, class Epilogue>
  void run(const T* x, int pitch, int rows, bool has_weights, Source source_of, Epilogue epilogue) {
    if (has_weights) {
      EACH(i, COPIES) {
        const int row = (i * THREADS + threadIdx.x) / WIDE;
        sources[i] = row < rows ? source_of(row) : -1;
      }
      if constexpr (Tiling::SCALAR) multiply_scalars(x, pitch);
      else if (Tiling::SPARSE && FEW < ROWS / 8 && are_few()) multiply_on_tensor_cores<FEW>(x, pitch);
      else multiply_on_tensor_cores<ROWS / 8>(x, pitch);
    }
    if constexpr (SPLIT > 1) cluster_arrive(), cluster_wait();
    else __syncthreads();

    Partials* const partials = reinterpret_cast<Partials*>(shared);
    for (int at = threadIdx.x; at / (COLUMNS / 4) * SPLIT + rank < rows; at += THREADS) {
      const int row = at / (COLUMNS / 4) * SPLIT + rank, column = at % (COLUMNS / 4) * 4;
      float sums[COUNT][4] = {};
      if (has_weights) EACH(block, SPLIT) EACH(part, SLICES) EACH(matrix, COUNT) {
        const Partials& from = *(SPLIT > 1 ? in_block(partials, block) : partials);
        const auto terms = *reinterpret_cast<const Vector<float, 4>*>(&from[part][matrix][row][column]);
        EACH(l, 4) sums[matrix][l] += terms.lane[l];
      }
      if (first_column + column < N) epilogue(row, first_column + column, sums);
    }
    // A block must outlive the others' reads of its memory.
    if constexpr (SPLIT > 1) cluster_arrive(), cluster_wait();
  }
};
