// An LSTM as one GEMM over all its inputs, and then one for each time step:
//
//   project_inputs    x[step, sample]  x  W  + biases           ->  projected[step, sample]
//   advance           h[sample]        x  R  + projected[step]  ->  gates  ->  c, h
//
// Both interleave the gates, so that a thread's adjacent columns are the four gates of a unit or two,
// and the cell is the GEMM's epilogue:
//
//   column   0      1       2     3       4      5       6     7
//            input  forget  cell  output  input  forget  cell  output
//            `--------- unit 0 --------'  `--------- unit 1 --------'

template <int UNITS>
struct Cells {
  float c[UNITS], h[UNITS];

  void advance(const float (&recurrent)[UNITS * 4], const float (&projected)[UNITS * 4]) {
    enum { INPUT, FORGET, CELL, OUTPUT };
    EACH(unit, UNITS) {
      float gates[4];
      EACH(i, 4) gates[i] = recurrent[unit * 4 + i] + projected[unit * 4 + i];
      c[unit] = fn_sigmoid(gates[FORGET]) * c[unit] + fn_sigmoid(gates[INPUT]) * tanh(gates[CELL]);
      h[unit] = fn_sigmoid(gates[OUTPUT]) * tanh(c[unit]);
    }
  }
};

// Tensors are those of the Recurrent primitive. Each direction has an equal share of the blocks.
template <class Layer, class T>
struct Lstm : Layer {
  using Layer::STEPS, Layer::BATCH, Layer::INPUTS, Layer::HIDDEN, Layer::DIRECTIONS;
  static constexpr i64 STATE = DIRECTIONS * BATCH * HIDDEN;
  static constexpr i64 MATRICES = 4ll * HIDDEN * (INPUTS + HIDDEN);  // W and R of one direction

  const T* weights;
  char* workspace;
  const int direction = blockIdx.x / (gridDim.x / DIRECTIONS);
  const int block = blockIdx.x % (gridDim.x / DIRECTIONS);

  // The workspace: | projected[direction, step, sample, 4 HIDDEN] | c, in float32 | even h | odd h |
  T* projected(int direction, int time) const {
    return reinterpret_cast<T*>(workspace) + i64(direction * STEPS + time) * BATCH * 4 * HIDDEN;
  }
  float* cells() const { return reinterpret_cast<float*>(projected(DIRECTIONS, 0)); }
  T* hidden(int step) const { return reinterpret_cast<T*>(cells() + STATE) + step % 2 * STATE; }

  template <class Problem, class Tiling>
  void project_inputs(const T* x) const {
    constexpr int LANES = Tiling::LANES;
    const T* biases = weights + DIRECTIONS * MATRICES + direction * 8 * HIDDEN;
    auto with_biases = [&](int, int n, const float (&acc)[LANES]) {
      Vector<T, LANES> sums;
      EACH(i, LANES) {
        const T* bias = biases + i % 4 * HIDDEN + (n + i) / 4;
        sums.lane[i] = T(acc[i] + (float(bias[0]) + float(bias[4 * HIDDEN])));
      }
      return sums;
    };
    auto keep = [&](i64 m, int n, const Vector<T, LANES>& sums) {
      store(sums.lane, projected(direction, 0) + m * 4 * HIDDEN + n);
    };
    gemm<Tiling>(Problem(), x, weights + direction * MATRICES, block, Epilogue{with_biases, keep});
  }

  template <class Problem, class Tiling>
  void advance(int step, const T* first_h, const T* first_c, T* y, T* last_h, T* last_c) const {
    EACH(each, DIRECTIONS)
      prefetch(projected(each, each ? STEPS - 1 - step : step), BATCH * 4 * HIDDEN * sizeof(T));
    const int time = direction ? STEPS - 1 - step : step;
    const T* previous = (step ? hidden(step - 1) : first_h) + direction * BATCH * HIDDEN;

    constexpr int LANES = Tiling::LANES;
    auto unit_at = [&](int m, int n) { return (direction * BATCH + m) * HIDDEN + n / 4; };
    auto advanced = [&](int m, int n, const float (&acc)[LANES]) {
      float inputs[LANES];
      Cells<LANES / 4> own;
      load(inputs, projected(direction, time) + m * 4 * HIDDEN + n);
      if (step) load(own.c, cells() + unit_at(m, n));
      else load(own.c, first_c + unit_at(m, n));
      own.advance(acc, inputs);
      return own;
    };
    auto keep = [&](int m, int n, const Cells<LANES / 4>& own) {
      const int unit = unit_at(m, n);
      store(own.h, y + (i64(time * BATCH + m) * DIRECTIONS + direction) * HIDDEN + n / 4);
      if (step == STEPS - 1) store(own.h, last_h + unit), store(own.c, last_c + unit);
      else store(own.h, hidden(step) + unit), store(own.c, cells() + unit);
    };
    const T* recurrence = weights + direction * MATRICES + 4 * HIDDEN * INPUTS;
    gemm<Tiling>(Problem(), previous, recurrence, block, Epilogue{advanced, keep});
  }
};
