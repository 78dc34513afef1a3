// A long row is cut into parts, one for each block. Three kernels follow each other, and a
// reduction ends with the second:
//
//   x          | part 0 | part 1 | part 2 |
//   summarise      S        S        S        a Summary of each part, in the workspace
//   merge                   S                 one of the whole row
//   normalise  | part 0 | part 1 | part 2 |   x is read again, from the end that is still in L2
//
// The order of every sum is fixed, so results do not change from run to run.

template <class T>
struct Summary {
  T centre;  // a mean, a softmax's maximum, or a reduction's result
  T spread;  // the sum of squares or of exponentials about it, and in a row's the final factor
  T count;   // of elements
};

// What one thread has seen in each of N lanes. Its sums are of distances from the first element,
// which is near enough to the mean of so few that little cancels.
template <class T, int N>
struct Moments {
  T origin[N] = {}, first[N] = {}, second[N] = {}, count = 0;

  void take(const T (&x)[N], bool is_first) {
    EACH(l, N) {
      if (is_first) origin[l] = x[l];
      const T distance = x[l] - origin[l];
      first[l] += distance, second[l] += distance * distance;
    }
    ++count;
  }

  T sum(int l) const { return count * origin[l] + first[l]; }

  T squares_about(int l, T mean) const {
    const T shift = origin[l] - mean;
    return second[l] + shift * (2 * first[l] + count * shift);
  }
};

// A row's summaries. TEAM adjacent threads share them, and all the block must make each call.
template <int TEAM, int BLOCK, class T, class Index>
struct Parts {
  const Summary<T>* summaries;
  Index count;

  template <class Term, class Combine>
  T combined(T identity, Term term, Combine combine) const {
    T total[1] = {identity};
    for (Index i = threadIdx.x % TEAM; i < count; i += TEAM)
      total[0] = combine(total[0], term(summaries[i]));
    team_combine<TEAM, 1, BLOCK>(total, combine);
    return total[0];
  }

  template <class Combine>
  T reduced(T identity, Combine combine) const {
    return combined(identity, [](Summary<T> part) { return part.centre; }, combine);
  }

  template <class Term>
  T sum(Term term) const {
    return combined(T(0), term, [](T a, T b) { return a + b; });
  }

  // Each part's squares are about its own mean, so nothing cancels where the mean is large.
  Summary<T> norm(Index length, T epsilon) const {
    T mean = sum([](Summary<T> part) { return part.centre * part.count; }) / length;
    T squares = sum([=](Summary<T> part) {
      return part.spread + part.count * (part.centre - mean) * (part.centre - mean);
    });
    return {mean, rsqrt(squares / length + epsilon)};
  }

  // A part that is wholly masked adds nothing, though its own sum is NaN.
  Summary<T> softmax() const {
    T row_max = reduced(-INF, [](T a, T b) { return fn_max(a, b); });
    T total = sum([=](Summary<T> part) {
      return part.centre == -INF ? T(0) : part.spread * quick_exp(part.centre - row_max);
    });
    return {row_max, 1 / total};
  }
};
