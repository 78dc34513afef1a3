// What happens to scores between their product and the softmax: a scale, a cap, a mask and sinks.
// `mask` and `sink` are generated functions of a position, like FlexAttention's `score_mod`.

// A run of keys.
struct Span {
  int begin, end;
};

template <class Form, class MaskFunction, class SinkFunction>
struct ScoreMod : Form {
  const MaskFunction mask;  // (float (&)[MASK_LANES], batch, head, row, first key)
  const SinkFunction sink;  // (float (&)[1], batch, head, row, 0)
  const Heads<const int> spans;
  const float scale, cap;

  // A score, but for its mask.
  float scaled(float product) const {
    if constexpr (!Form::CAPPED) return product * scale;
    const float x = product * (scale / cap);
    if constexpr (Form::EXACT_CAP) return cap * tanhf(x);
    return cap - 2 * cap * reciprocal(exp2_approx(x * (2 * LOG2_E)) + 1);
  }

  float mask_at(int batch, int head, int row, int key) const {
    float bias[1];
    return mask(bias, batch, head, row, key), bias[0];
  }

  // The keys to which the mask adds nothing, in any of a warp's 16 rows from `top` on.
  Span plain_keys(int batch, int head, int top, const Sizes& sizes) const {
    const int queries = sizes.queries, keys = sizes.mask_keys;
    if constexpr (!Form::HAS_SPANS) return {0, Form::MASKED ? 0 : keys};
    const int* span = spans.at(batch, head, min(top + int(threadIdx.x % 16), queries - 1));
    return {keys - int(warp_min(min(u32(span[1]), u32(keys)))),
            int(warp_min(min(u32(span[0]), u32(keys))))};
  }

  bool masks_any(Span plain, int start, int stop) const {
    return Form::MASKED && (!Form::HAS_SPANS || start < plain.begin || stop > plain.end);
  }

  // The keys that any of ROWS rows from `top` on can see, and at least one.
  template <int ROWS>
  Span visible_keys(int batch, int head, int top, const Sizes& sizes) const {
    const int queries = sizes.queries, keys = sizes.keys, all = sizes.mask_keys;
    if constexpr (!Form::HAS_SPANS) return {0, Form::CAUSAL ? min(keys, top + ROWS) : keys};
    u32 from_first = 1, from_last = 0;
    for (int row = threadIdx.x % 32; row < ROWS; row += 32) {
      const int* span = spans.at(batch, head, min(top + row, queries - 1));
      from_first = max(from_first, u32(span[2])), from_last = max(from_last, u32(span[3]));
    }
    const int end = min(warp_max(from_first), u32(keys));
    return {min(all - int(min(warp_max(from_last), u32(all))), end - 1), end};
  }

  // What a row's finished accumulator is multiplied by.
  float normaliser(OnlineSoftmax softmax, int batch, int head, int row) const {
    if constexpr (Form::HAS_SINKS) {
      float score[1];
      sink(score, batch, head, row, 0);
      softmax.add(score[0]);
    }
    const bool is_empty = Form::RAW_MASK ? softmax.row_sum == 0 : softmax.row_max == HIDDEN;
    return Form::ZEROES_EMPTY_ROWS && is_empty ? 0.f : reciprocal(softmax.row_sum);
  }
};

template <class Form, class MaskFunction, class SinkFunction>
ScoreMod<Form, MaskFunction, SinkFunction> score_mod(MaskFunction mask, SinkFunction sink, Heads<const int> spans,
                                                     float scale, float cap) {
  return {{}, mask, sink, spans, scale, cap};
}
