// Finds the greatest few of a row by radix selection. A block holds a chunk in registers.
//
//   row         | chunk 0 | chunk 1 | chunk 2 |
//   earlier     | COUNT   | COUNT   | COUNT   |      entries in the workspace, in no set order
//   the last              | COUNT   |                positions, in order
//
// An entry is a key above the complement of its position. So no two are equal, a tie goes to the
// earlier position, and 0 is free to mean none.

// Unsigned numbers in the order of `precedes`.
inline u32 ordered_bits(float x) {
  const u32 bits = __float_as_uint(x + 0.f);  // which has no negative zero
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

template <class T>
u32 ordered_bits(T x) { return T(-1) < T(0) ? u32(x) ^ 1u << 31 : u32(x); }

template <bool DESCENDING, class T>
u64 entry_of(T x, u32 position) { return u64(DESCENDING ? ordered_bits(x) : ~ordered_bits(x)) << 32 | ~position; }

// A number that just COUNT of the block's entries reach, or all of them if there are fewer.
template <int COUNT, int ITEMS>
u64 threshold_of(const u64 (&entries)[ITEMS]) {
  constexpr int BINS = 256, OWN = BINS / 32;
  __shared__ int counts[BINS], digit, above, within;
  u64 prefix = 0;
  NO_UNROLL for (int shift = 56, wanted = COUNT;; shift -= 8) {
    if (threadIdx.x < BINS) counts[threadIdx.x] = 0;
    __syncthreads();
    EACH(i, ITEMS)
      if (const u64 rest = (entries[i] ^ prefix) >> shift; entries[i] && rest < BINS) atomicAdd(&counts[rest], 1);
    __syncthreads();

    // One warp finds the bin in which the count from the top reaches `wanted`, or else the lowest.
    if (const int lane = threadIdx.x; lane < 32) {
      const int top = BINS - 1 - lane * OWN;
      int own = 0;
      EACH(i, OWN) own += counts[top - i];
      int through = own;
      EACH(i, 5) if (const int before = __shfl_up_sync(~0u, through, 1 << i); lane >= 1 << i) through += before;
      int passed = through - own;
      EACH(i, OWN) {
        const int count = counts[top - i];
        if (passed < wanted && (passed + count >= wanted || top == i)) digit = top - i, above = passed, within = count;
        passed += count;
      }
    }
    __syncthreads();
    prefix |= u64(digit) << shift, wanted -= above;
    if (within <= wanted) return prefix;
  }
}

// `entry_at(i)` is one of the chunk's `length`. `keep(slot, entry)` takes each of COUNT results.
template <int COUNT, int THREADS, int ITEMS, bool SORTS, class EntryAt, class Keep>
void select_top(int length, EntryAt entry_at, Keep keep) {
  __shared__ u64 chosen[COUNT];
  __shared__ int taken;
  u64 entries[ITEMS];
  EACH(i, ITEMS) entries[i] = entry_at(min(i * THREADS + int(threadIdx.x), length - 1));
  EACH(i, ITEMS) if (i * THREADS + threadIdx.x >= length) entries[i] = 0;
  if (threadIdx.x == 0) taken = 0;

  const u64 threshold = threshold_of<COUNT>(entries);
  EACH(i, ITEMS) if (entries[i] && entries[i] >= threshold) chosen[atomicAdd(&taken, 1)] = entries[i];
  __syncthreads();

  for (int slot = threadIdx.x; slot < COUNT; slot += THREADS) {
    const u64 entry = slot < taken ? chosen[slot] : 0;
    int rank = 0;
    if (SORTS) for (int other = 0; other < COUNT; ++other) rank += chosen[other] > entry;
    keep(SORTS ? rank : slot, entry);
  }
}
