// Depthwise convolution of channels-last images. Adjacent threads take adjacent channels, and each
// keeps its results in registers, so that it reads an input once for all the windows that hold it.
//
//   depthwise: a tile at once           sweep: down a strip, a row at a time
//
//            SPAN                                SPAN
//     +---------------+                   +---------------+
//     |    COLUMNS    |                   |   finished    |
//     |  +---------+  |                   |  +---------+  |
//     |  | results |  | ROWS              |  | oldest  |  |  each line that is read adds to
//     |  +---------+  |                   |  | newest  |  |  every unfinished row
//     |    inputs     |                   |  +---------+  |
//     +---------------+                   |       v       |

// One axis of a convolution's window.
template <int SIZE_, int STRIDE_, int DILATION_>
struct Taps {
  static constexpr int SIZE = SIZE_, STRIDE = STRIDE_, DILATION = DILATION_;
  static constexpr int span(int outputs) {
    return (outputs - 1) * STRIDE + (SIZE - 1) * DILATION + 1;
  }
};

// Convolves N channels for a tile of ROWS x COLUMNS outputs.
// `x` is one channels-last image, and `w` is [tap row, tap column, channel]. Both already point at
// the first channel. `top` and `left` are where the tile's first window starts.
template <class Down, class Across, int ROWS, int COLUMNS, int N, class T, class Index>
void depthwise(float (&acc)[ROWS][COLUMNS][N], const T* x, const T* w, int top, int left,
               int height, int width, Index channels) {
  constexpr int SPAN = Across::span(COLUMNS);
  EACH(row, ROWS) EACH(column, COLUMNS) EACH(i, N) acc[row][column][i] = 0;

  EACH(dy, Down::span(ROWS)) {
    // Loading under a predicate, with no branch, lets all of a tile's loads be in flight together.
    bool row_inside = u32(top + dy) < u32(height);
    const T* line = x + (Index(top + dy) * width + left) * channels;
    Vector<T, N> inputs[SPAN];
    EACH(dx, SPAN) {
      inputs[dx] = {};
      if (row_inside && u32(left + dx) < u32(width))
        inputs[dx] = *reinterpret_cast<const Vector<T, N>*>(line + dx * channels);
    }

    // The line adds to each row of results whose window it crosses.
    EACH(row, ROWS) {
      int reach = dy - row * Down::STRIDE;
      if (reach < 0 || reach % Down::DILATION || reach / Down::DILATION >= Down::SIZE) continue;
      EACH(tap, Across::SIZE) {
        float weights[N];
        load(weights, w + (reach / Down::DILATION * Across::SIZE + tap) * channels);
        EACH(column, COLUMNS) EACH(i, N) {
          float input = inputs[column * Across::STRIDE + tap * Across::DILATION].lane[i];
          acc[row][column][i] += input * weights[i];
        }
      }
    }
  }
}

// The same for one channel and a strip of `rows` x COLUMNS outputs, with no dilation. The weights
// stay in registers, and the loop in the instruction cache. Each step reads STRIDE lines, and hands
// one row to `epilogue(row, acc)`. This awaits the kernel ahead.
template <class Down, class Across, int COLUMNS, class T, class Index, class Epilogue>
void sweep(const T* x, const T* w, int top, int left, int height, int width, Index channels,
           int rows, Epilogue epilogue) {
  constexpr int SPAN = Across::span(COLUMNS), STRIDE = Down::STRIDE;
  constexpr int OLDEST = (Down::SIZE - 1) / STRIDE, PREFETCHED_STEPS = 4;
  static_assert(SPAN <= 32);

  float weights[Down::SIZE][Across::SIZE];
  EACH(dy, Down::SIZE) EACH(dx, Across::SIZE)
    weights[dy][dx] = w[(dy * Across::SIZE + dx) * channels];

  u32 columns_inside = 0;
  EACH(dx, SPAN) columns_inside |= u32(u32(left + dx) < u32(width)) << dx;
  const int bottom = min(height, top + (rows - 1) * STRIDE + Down::SIZE);

  // Stage 1: lines go to L2. Threads whose channels share a 32-byte sector ask for a pixel each.
  const int own_pixel = left + Across::SIZE / 2 + threadIdx.x % (32 / sizeof(T));
  auto prefetch_lines = [&](int step) {
    EACH(dy, STRIDE) {
      const int y = top + step * STRIDE + dy;
      if (y >= 0 && y < bottom && u32(own_pixel) < u32(width))
        asm volatile("prefetch.global.L2 [%0];"
                     ::"l"(x + (Index(y) * width + own_pixel) * channels));
    }
  };

  // Stage 2: the next step's lines go to registers, while this step multiplies.
  T fetched[STRIDE][SPAN];
  auto fetch = [&](int step) {
    EACH(dy, STRIDE) {
      const int y = top + step * STRIDE + dy;
      const T* line = x + (Index(y) * width + left) * channels;
      u32 inside = y >= 0 && y < bottom ? columns_inside : 0;
      asm("" : "+r"(inside));  // kept as bits, it sets seven predicates in one instruction
      EACH(dx, SPAN) {
        fetched[dy][dx] = {};
        if (inside >> dx & 1) fetched[dy][dx] = line[dx * channels];
      }
    }
  };
  float inputs[STRIDE][SPAN];
  auto widen = [&] { EACH(dy, STRIDE) EACH(dx, SPAN) inputs[dy][dx] = fetched[dy][dx]; };

  // Stage 3: they add to the unfinished rows, which lie by their age in steps. A row's first
  // multiply-add also moves it up a place.
  float acc[OLDEST + 1][COLUMNS] = {};
  auto advance = [&](int step, bool adds) {
    EACH(younger, OLDEST + 1) {
      const int age = OLDEST - younger;
      EACH(column, COLUMNS) acc[age][column] = age ? acc[age - 1][column] : 0;
      EACH(dy, STRIDE) if (adds && age * STRIDE + dy < Down::SIZE)
        EACH(dx, Across::SIZE) EACH(column, COLUMNS)
          acc[age][column] +=
              inputs[dy][column * Across::STRIDE + dx] * weights[age * STRIDE + dy][dx];
    }
    if (step >= OLDEST) epilogue(step - OLDEST, acc[OLDEST]);
  };

  int step = min(max(-top, 0) / STRIDE, OLDEST);  // those before would add only padding
  // A loop of known length is unrolled despite the pragma, and takes up to thrice the time.
  asm("" : "+r"(step));
  await_predecessor();
  fetch(step);
  EACH(later, PREFETCHED_STEPS - 1) prefetch_lines(step + 1 + later);
  widen();

  NO_UNROLL for (; top + step * STRIDE < bottom && step < rows + OLDEST; ++step) {
    fetch(step + 1);
    prefetch_lines(step + PREFETCHED_STEPS);
    advance(step, true);
    widen();
  }
  // Below the image, the last rows only age.
  NO_UNROLL for (; step < rows + OLDEST; ++step) advance(step, false);
}
