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
    constexpr int LANES = Form::MASK_LANES;
    float bias[LANES];
    mask(bias, batch, head, row, key / LANES * LANES);
    return key % LANES ? bias[LANES - 1] : bias[0];
  }

  // Multiplies a thread's scores by `unit`, and adds their mask. They lie as an MMA leaves them: in
  // two `rows`, and in pairs of keys, eight apart, from `first` on. Only the first WHOLE keys of the
  // tile are sure to exist.
  template <int WHOLE, int N>
  void add_mask(float (&scores)[N], float unit, int batch, int head, const int (&rows)[2], int first,
                const Sizes& sizes) const {
    if constexpr (Form::HAS_SPANS && !Form::HAS_WINDOW)
      if (add_mask_from_spans(scores, unit, batch, head, rows, first, sizes.mask_keys)) return;
    constexpr int LANES = Form::MASK_LANES;
    EACH(octet, N / 4) EACH(part, 2 / LANES) EACH(half, 2) {
      const int key = first + octet * 8 + part;
      float bias[LANES];
      mask(bias, batch, head, rows[half], octet * 8 + 8 <= WHOLE ? key : min(key, sizes.mask_keys - LANES));
      EACH(i, LANES) {
        float& score = scores[octet * 4 + half * 2 + part + i];
        score = score * unit + bias[i];
      }
    }
  }

  // Most masks are zero on one run of keys and hide the rest, or are level. Their spans then say
  // all, and nothing is computed or loaded for each key. False unless that holds for the whole warp.
  template <int N>
  bool add_mask_from_spans(float (&scores)[N], float unit, int batch, int head, const int (&rows)[2], int first,
                           int keys) const {
    int span[2][4];
    bool is_level[2], is_told = true;
    EACH(half, 2) {
      load(span[half], spans.at(batch, head, rows[half]));
      const auto [end, back, visible_end, visible_back] = span[half];
      is_level[half] = end == 0 && back == LEVEL;
      is_told &= is_level[half] || (end > 0 && end == visible_end && back == visible_back);
    }
    if (!__all_sync(~0u, is_told)) return false;
    EACH(half, 2) {
      const float outside = is_level[half] ? mask_at(batch, head, rows[half], 0) : -INF;
      const int begin = keys - span[half][1];
      const u32 length = max(span[half][0] - begin, 0);
      EACH(octet, N / 4) EACH(i, 2) {
        float& score = scores[octet * 4 + half * 2 + i];
        score = score * unit + (u32(first - begin + octet * 8 + i) < length ? 0 : outside);
      }
    }
    return true;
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
