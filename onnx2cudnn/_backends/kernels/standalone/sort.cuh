// A total order, in which NaN is the largest.
template <bool DESCENDING, class T>
bool precedes(T x, T y) {
  const T low = DESCENDING ? y : x, high = DESCENDING ? x : y;
  return low < high || (high != high && low == low);
}

// One pass of a stable merge sort. The `length` keys are sorted in runs of `run`. Gives the place of
// the key at `own` once each WAYS runs are merged: it searches the others for what goes before it.
template <int WAYS, bool DESCENDING, class KeyAt>
i64 merged_place(i64 own, i64 run, i64 length, KeyAt key_at) {
  const auto key = key_at(own);
  const i64 own_start = own / run * run, first = own / (run * WAYS) * (run * WAYS);
  i64 place = first + own - own_start;
  for (i64 start = first; start < first + run * WAYS && start < length; start += run) {
    if (start == own_start) continue;
    i64 low = start, high = start + run < length ? start + run : length;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      const auto other = key_at(middle);
      const bool before = start < own_start ? !precedes<DESCENDING>(key, other)
                                            : precedes<DESCENDING>(other, key);
      if (before) low = middle + 1;
      else high = middle;
    }
    place += low - start;
  }
  return place;
}
