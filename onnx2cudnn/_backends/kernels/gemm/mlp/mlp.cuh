// Two products on wgmma, with a pointwise function between them. It has the shape of FlashAttention:
// the hidden rows are made a CHUNK of channels at a time, and go from one product's accumulators
// straight into the other's operands.
//
//            INPUTS            CHUNK at a time ->                OUTPUTS
//          +--------+       +--------+--------+- - -+          +---------+
//      64  |  rows  |  x W1 | hidden |        |     |   x W2   |   acc   |     for each of the WARPGROUPS
//          +--------+       +--------+--------+- - -+          +---------+
//
// A quad of threads holds two whole rows in registers, and so can normalise them first. Blocks are
// persistent and load both weights once, so no warpgroup waits for another.

template <class Form, class T>
struct Mlp : Form {
  using Form::INPUTS, Form::OUTPUTS, Form::CHUNK, Form::PANEL;

  static constexpr int ROWS = Form::WARPGROUPS * 64, CHUNKS = Form::HIDDEN / CHUNK;
  // A chunk: | the first weights, in panels of PANEL terms | the second weights |. Their barriers follow all.
  static constexpr int PANELS = ceil_div(INPUTS, PANEL), PANEL_BYTES = CHUNK * PANEL * 2, SECOND_AT = PANELS * PANEL_BYTES;
  static constexpr int CHUNK_BYTES = SECOND_AT + ceil_div(OUTPUTS, 16) * 16 * CHUNK * 2;

  // Element i of any of these lies in row `i / 2 % 2` of the thread's two, and in `column(i)`.
  using Rows = float[INPUTS / 2];
  using Hidden = float[CHUNK / 2];
  using Accumulators = float[OUTPUTS / 2];

  char* const shared;
  const TensorMap &first, &second;
  const int all_rows;
  const u32 base = shared_address(shared);
  const Barrier loaded{base + CHUNKS * CHUNK_BYTES};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int tiles = ceil_div(all_rows, ROWS);
  int top;  // the thread's first row

  // Each function takes a row, a column and a pair of numbers, which it may change.
  template <class Load, class Affine, class Activate, class Finish, class Store>
  void run(bool backwards, float epsilon, Load load, Affine affine, Activate activate, Finish finish, Store store) {
    if (int(blockIdx.x) >= tiles) return await_predecessor();
    if (threadIdx.x < CHUNKS) loaded[threadIdx.x].init(1);
    fence_barrier_init<1>();
    if (warp == 0 && elect_one()) NO_UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) fetch(chunk);
    __syncwarp();
    await_predecessor();

    NO_UNROLL for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      top = (backwards ? tiles - 1 - tile : tile) * ROWS + warp * 16 + lane / 4;
      Rows rows;
      apply(load, rows);
      if constexpr (Form::NORMALISES) normalise(rows, epsilon), apply(affine, rows);
      u32 inputs[INPUTS / 16][4];
      to_operands(inputs, rows);

      Accumulators acc = {};
      mainloop(acc, inputs, activate);
      apply(finish, acc);
      EACH(i, OUTPUTS / 4) if (const int row = top + i % 2 * 8; row < all_rows) {
        float pair[2] = {acc[2 * i], acc[2 * i + 1]};
        store(row, column(2 * i), pair);
      }
    }
  }

  // A chunk's activation runs beside the second product of the chunk before.
  template <class Activate>
  void mainloop(Accumulators& acc, const u32 (&inputs)[INPUTS / 16][4], Activate activate) const {
    Hidden hidden;
    u32 activations[CHUNK / 16][4];
    start_first(hidden, inputs, 0);
    wait<0>(hidden);
    apply(activate, hidden);
    to_operands(activations, hidden);
    fence_operands(acc);
    NO_UNROLL for (int chunk = 1; chunk < CHUNKS; ++chunk) {
      start_first(hidden, inputs, chunk);
      start_second(acc, activations, chunk - 1);
      wait<1>(hidden);
      apply(activate, hidden, chunk * CHUNK);
      fence_operands(hidden);
      wait<0>(acc);
      to_operands(activations, hidden);
    }
    start_second(acc, activations, CHUNKS - 1);
    wait<0>(acc);
  }

  // ---- A thread's numbers ----

  int column(int i) const { return i / 4 * 8 + lane % 4 * 2; }

  template <class Function, int N>
  void apply(Function function, float (&numbers)[N], int first_column = 0) const {
    EACH(i, N / 2) {
      float pair[2] = {numbers[2 * i], numbers[2 * i + 1]};
      function(min(top + i % 2 * 8, all_rows - 1), first_column + column(2 * i), pair);
      numbers[2 * i] = pair[0], numbers[2 * i + 1] = pair[1];
    }
  }

  static void normalise(Rows& rows, float epsilon) {
    EACH(half, 2) {
      auto mean_of = [&](auto term) {
        float sum = 0;
        EACH(i, INPUTS / 2) if (i / 2 % 2 == half) sum += term(rows[i]);
        EACH(bit, 2) sum += __shfl_xor_sync(~0u, sum, 1 << bit);
        return sum * (1.f / INPUTS);
      };
      const float mean = Form::CENTRES ? mean_of([](float x) { return x; }) : 0;
      const float factor = rsqrt(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
      EACH(i, INPUTS / 2) if (i / 2 % 2 == half) rows[i] = (rows[i] - mean) * factor;
    }
  }

  template <int STEPS>
  static void to_operands(u32 (&operands)[STEPS][4], const float (&numbers)[STEPS * 8]) {
    EACH(i, STEPS * 4) {
      operands[i / 4][i % 4] = pack(T(), numbers[2 * i], numbers[2 * i + 1]);
      ASM("" : "+r"(operands[i / 4][i % 4]) :);  // written before wgmma's fence, not after
    }
  }

  // ---- The weights, and the products ----

  u32 weights_of(int chunk) const { return base + chunk * CHUNK_BYTES; }

  void fetch(int chunk) const {
    const Barrier done = loaded[chunk];
    const int channel = chunk * CHUNK;
    done.arrive_expect_tx(SECOND_AT + OUTPUTS * CHUNK * 2);
    EACH(panel, PANELS) tma_load(weights_of(chunk) + panel * PANEL_BYTES, first, done, panel * PANEL, channel);
    tma_load(weights_of(chunk) + SECOND_AT, second, done, channel, 0);
  }

  void start_first(Hidden& hidden, const u32 (&inputs)[INPUTS / 16][4], int chunk) const {
    const u64 weights = matrix_descriptor<PANEL * 2>(weights_of(chunk));
    loaded[chunk].wait(0);
    wgmma_fence();
    EACH(k, INPUTS / 16)
      Form::first_wgmma(hidden, inputs[k], advanced(weights, k * 16 / PANEL * PANEL_BYTES + k * 16 % PANEL * 2), k > 0);
    wgmma_commit();
  }

  void start_second(Accumulators& acc, const u32 (&activations)[CHUNK / 16][4], int chunk) const {
    const u64 weights = matrix_descriptor<CHUNK * 2>(weights_of(chunk) + SECOND_AT);
    wgmma_fence();
    EACH(k, CHUNK / 16) Form::second_wgmma(acc, activations[k], advanced(weights, k * 32));
    wgmma_commit();
  }

  // For a product that has PENDING others behind it.
  template <int PENDING, int N>
  static void wait(float (&product)[N]) {
    wgmma_wait<PENDING>();
    fence_operands(product);
  }
};

// This awaits the kernel ahead.
template <class Form, class T, class... Functions>
void run_mlp(const TensorMap& first, const TensorMap& second, int rows, bool backwards, float epsilon, Functions... functions) {
  extern __shared__ __align__(1024) char shared[];
  Mlp<Form, T>{{}, shared, first, second, rows}.run(backwards, epsilon, functions...);
}
