// One axis of a convolution's window.
template <int SIZE_, int STRIDE_, int DILATION_>
struct Taps {
  static constexpr int SIZE = SIZE_, STRIDE = STRIDE_, DILATION = DILATION_;
  static constexpr int span(int outputs) { return (outputs - 1) * STRIDE + (SIZE - 1) * DILATION + 1; }
};

// Convolves N channels for a tile of ROWS x COLUMNS outputs, and reads each input only once.
// `x` is one channels-last image, and `w` is [tap row, tap column, channel]. Both already point at
// the first channel. `top` and `left` are where the tile's first window starts.
template <class Down, class Across, int ROWS, int COLUMNS, int N, class T, class Index>
void depthwise(float (&sums)[ROWS][COLUMNS][N], const T* x, const T* w, int top, int left,
               int height, int width, Index channels) {
  constexpr int SPAN = Across::span(COLUMNS);
  EACH(row, ROWS) EACH(column, COLUMNS) EACH(i, N) sums[row][column][i] = 0;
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
    EACH(row, ROWS) {
      int reach = dy - row * Down::STRIDE;
      if (reach < 0 || reach % Down::DILATION || reach / Down::DILATION >= Down::SIZE) continue;
      EACH(tap, Across::SIZE) {
        float weights[N];
        load(weights, w + (reach / Down::DILATION * Across::SIZE + tap) * channels);
        EACH(column, COLUMNS) EACH(i, N) {
          float input = inputs[column * Across::STRIDE + tap * Across::DILATION].lane[i];
          sums[row][column][i] += input * weights[i];
        }
      }
    }
  }
}
