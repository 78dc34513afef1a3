// Greedy non-maximum suppression of one row by a whole block, with no sort. Each round takes the
// best box that is left, and drops those that overlap it. A thread keeps a list of its own boxes
// that are left, so rounds get shorter, and boxes below the least score cost nothing.

struct Box {
  float top, left, bottom, right;
  float area() const { return __fmul_rn(bottom - top, right - left); }
};

// From two opposite corners, or from its centre and its sides.
template <bool CENTRED>
Box box_of(float a, float b, float c, float d) {
  if (CENTRED) return box_of<false>(a - c * 0.5f, b - d * 0.5f, a + c * 0.5f, b + d * 0.5f);
  return {fn_min(a, c), fn_min(b, d), fn_max(a, c), fn_max(b, d)};
}

// Products are rounded before they are added, so that a tie with the threshold falls as in NumPy.
inline float intersection_over_union(Box a, Box b) {
  const float height = fn_min(a.bottom, b.bottom) - fn_max(a.top, b.top);
  const float width = fn_min(a.right, b.right) - fn_max(a.left, b.left);
  const float shared = __fmul_rn(fn_relu(height), fn_relu(width));
  return shared / (a.area() + b.area() - shared);
}

// `entry_at(i)` is box i's score as top.cuh has it, or 0 if it is too low. `lists` has room for
// `count`. `keep(slot, i)` is told of each box that is taken. Gives how many there were.
template <int THREADS, class EntryAt, class BoxAt, class Keep>
int suppress(int count, int most, float threshold, u64* lists, EntryAt entry_at, BoxAt box_at, Keep keep) {
  const auto greater = [](u64 a, u64 b) { return a > b ? a : b; };
  u64* const own = lists + threadIdx.x;
  u64 best[1] = {};
  int left = 0;
  for (int i = threadIdx.x; i < count; i += THREADS)
    if (const u64 entry = entry_at(i)) own[left++ * THREADS] = entry, best[0] = greater(best[0], entry);

  for (int slot = 0; slot < most; ++slot) {
    team_combine<THREADS, 1, THREADS>(best, greater);
    const u64 taken = best[0];
    if (!taken) return slot;
    if (threadIdx.x == 0) keep(slot, ~u32(taken));

    const Box box = box_at(~u32(taken));
    const int listed = left;
    best[0] = left = 0;
    for (int i = 0; i < listed; ++i) {
      const u64 entry = own[i * THREADS];
      if (entry == taken || intersection_over_union(box_at(~u32(entry)), box) > threshold) continue;
      own[left++ * THREADS] = entry, best[0] = greater(best[0], entry);
    }
  }
  return most;
}
