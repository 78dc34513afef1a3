// Sorts the kept tokens of a batch to the front, as `ops.TokenOrder` says. A block takes one row.

// `is_kept(token)` reads the flag of a token of the flattened batch. `table` is the op's result.
template <int THREADS, int SEQUENCES_AT, class Flags>
void order_tokens(Flags is_kept, int* table, int batch, int length) {
  __shared__ int counts[THREADS / 32];
  const int row = blockIdx.x, first = row * length, tokens = batch * length;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  // Adds up a number of each warp: that of all the warps, and of those before this one.
  auto across_warps = [&](int own, int& before) {
    __syncthreads();
    if (lane == 0) counts[warp] = own;
    __syncthreads();
    int total = before = 0;
    EACH(other, THREADS / 32) total += counts[other], before += other < warp ? counts[other] : 0;
    return total;
  };

  // Counting the earlier rows again is quicker than waiting for their blocks.
  int earlier = 0, unused;
  _Pragma("unroll 8") for (int token = threadIdx.x; token < first; token += THREADS) earlier += is_kept(token);
  EACH(step, 5) earlier += __shfl_xor_sync(~0u, earlier, 1 << step);
  const int start = across_warps(earlier, unused);

  int* const planes = table + SEQUENCES_AT + 2 * batch;
  int count = 0;
  for (int base = 0; base < length; base += THREADS) {
    const int position = base + threadIdx.x, token = first + position;
    const bool kept = position < length && is_kept(token);
    const u32 ballot = __ballot_sync(~0u, kept);
    int rank;  // how many of the row's tokens before this one are kept
    const int added = across_warps(__popc(ballot), rank);
    rank += count + __popc(ballot & (1u << lane) - 1), count += added;
    if (position >= length) continue;

    // Dropped tokens fill the slots from the last one back.
    const int slot = kept ? start + rank : tokens - 1 - (token - start - rank);
    planes[slot] = token, planes[tokens + slot] = row, planes[2 * tokens + slot] = position;
    planes[3 * tokens + token] = kept ? slot : tokens;
    planes[4 * tokens + first + (kept ? rank : length - 1 - (position - rank))] = position;
  }
  if (threadIdx.x == 0) table[SEQUENCES_AT + 2 * row] = start, table[SEQUENCES_AT + 2 * row + 1] = count;
  if (row == batch - 1 && threadIdx.x < SEQUENCES_AT) table[threadIdx.x] = start + count;
}
