// What the two ways to walk one query's keys have in common: their share of the work, and its result.

// The keys from `begin` up to `end`, for HEADS queries that read them all.
struct Share {
  int batch, first_head, key_head, begin, end;
};

// The partial results of several warps or blocks, in shared memory.
template <int PARTS, int HEADS, int WIDTH>
struct Parts {
  float row_max[PARTS][HEADS], row_sum[PARTS][HEADS], acc[PARTS][HEADS][WIDTH];

  struct Merged { OnlineSoftmax softmax; float acc; };

  void set(int part, int head, const OnlineSoftmax& softmax) {
    row_max[part][head] = softmax.row_max, row_sum[part][head] = softmax.row_sum;
  }

  Merged merged(int head, int column) const {
    Merged all = {{row_max[0][head]}, 0};
    EACH(part, PARTS) all.softmax.row_max = fmaxf(all.softmax.row_max, row_max[part][head]);
    EACH(part, PARTS) {
      const float correction = all.softmax.weight_of(row_max[part][head]);
      all.softmax.count(row_sum[part][head] * correction);
      all.acc += acc[part][head][column] * correction;
    }
    return all;
  }
};

template <class Form>
using WarpParts = Parts<Form::WARPS, Form::HEADS, Form::VALUE_WIDTH>;

template <class Form>
using BlockParts = Parts<Form::SPLIT, Form::HEADS, Form::VALUE_WIDTH>;
