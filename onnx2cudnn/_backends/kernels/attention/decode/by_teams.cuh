// Walks one query's keys without tensor cores, as exact float32 and the widest heads need.
//
// A TEAM of threads takes DEPTH keys at a time, eight columns to a thread, and keeps an online softmax.

// Attention over some of the keys, with this thread's eight columns of its accumulator.
struct Partial : OnlineSoftmax {
  float acc[8] = {};

  void rescale_all(float new_max) {
    const float correction = rescale(new_max);
    EACH(i, 8) acc[i] *= correction;
  }

  template <int TEAM>
  void merge_within_warp() {
    rescale_all(max_across_lanes<TEAM, 32>(row_max));
    row_sum = sum_across_lanes<TEAM, 32>(row_sum);
    EACH(i, 8) acc[i] = sum_across_lanes<TEAM, 32>(acc[i]);
  }
};

template <class Form, class T, class Keys, class Values, class Mod>
void walk(WarpParts<Form>& warps, Heads<const T> q, const Keys& k, const Values& v, const Mod& mod, const Share& share) {
  constexpr int TEAM = Form::TEAM, DEPTH = Form::DEPTH, HEADS = Form::HEADS, TEAMS = Form::WARPS * 32 / TEAM;
  const auto [batch, first_head, key_head, begin, end] = share;
  const int team = threadIdx.x / TEAM, column = threadIdx.x % TEAM * 8;
  const bool has_key = column < Form::KEY_WIDTH, has_value = column < Form::VALUE_WIDTH;

  const auto own_keys = k.of(batch, key_head, column, has_key);
  const auto own_values = v.of(batch, key_head, column, has_value);
  Vector<T, 8> query[HEADS];
  EACH(head, HEADS) query[head] = eight_at(q.at(batch, first_head + head, 0) + column, has_key);
  Partial partials[HEADS];
  for (int start = begin; start < end; start += DEPTH * TEAMS) {
    // Load.
    Vector<T, 8> key_rows[DEPTH], value_rows[DEPTH];
    float scores[HEADS][DEPTH];
    int places[DEPTH][2];
    EACH(i, DEPTH) {
      int key = start + team + i * TEAMS;
      places[i][0] = own_keys.locate(key, key < end), places[i][1] = own_values.locate(key, key < end);
    }
    EACH(i, DEPTH) {
      int key = start + team + i * TEAMS;
      key_rows[i] = own_keys.load(key, places[i][0], key < end);
      value_rows[i] = own_values.load(key, places[i][1], key < end);
      EACH(head, HEADS)
        scores[head][i] = key >= end ? -INF : mod.mask_at(batch, first_head + head, 0, key);
    }
    EACH(head, HEADS) {
      // Score.
      Partial& partial = partials[head];
      float new_max = partial.row_max;
      EACH(i, DEPTH) {
        float product = 0;
        EACH(j, 8) product += float(query[head].lane[j]) * float(key_rows[i].lane[j]);
        scores[head][i] += mod.scaled(sum_across_lanes<1, TEAM>(product));
        new_max = fmaxf(new_max, scores[head][i]);
      }
      // Weigh.
      partial.rescale_all(new_max);
      EACH(i, DEPTH) {
        const float weight = partial.add(scores[head][i]);
        EACH(j, 8) partial.acc[j] += weight * float(value_rows[i].lane[j]);
      }
    }
  }

  // Merge the warp's teams.
  EACH(head, HEADS) {
    Partial& partial = partials[head];
    partial.merge_within_warp<TEAM>();
    if (int warp = threadIdx.x / 32; threadIdx.x % 32 < TEAM && has_value) {
      if (column == 0) warps.set(warp, head, partial);
      EACH(j, 8) warps.acc[warp][head][column + j] = partial.acc[j];
    }
  }
}
