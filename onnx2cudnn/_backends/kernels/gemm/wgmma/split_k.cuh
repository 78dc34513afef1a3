// The split-K reduction within a cluster. Each warp's rows are owned by one block, which runs their
// epilogue. The other blocks send it their accumulators through distributed shared memory, at OFFSET.

template <class C, int OFFSET>
struct SplitK {
  static constexpr int PARTIAL_BYTES = C::MMAS_M * C::ACC_PER_MMA * 32 * 4;  // one warp's accumulators
  static constexpr int SHARED_BYTES = ceil_div(C::WARPS, C::SPLIT_K) * (C::SPLIT_K - 1) * PARTIAL_BYTES;
  static constexpr int BARRIERS = C::WARPS;

  char* const shared;
  const Barrier received;  // for each warp
  const int rank, warp, lane;

  bool owns_rows() const { return C::SPLIT_K == 1 || warp % C::SPLIT_K == rank; }

  // Leaves the total in the owner's `acc`.
  void reduce(typename C::Accumulators& acc) const {
    constexpr int VECTORS = C::ACC_PER_MMA / 4, VECTOR_BYTES = 32 * 16;  // four accumulators from each lane
    const int owner = warp % C::SPLIT_K;
    const u32 first = OFFSET + warp / C::SPLIT_K * (C::SPLIT_K - 1) * PARTIAL_BYTES + lane * 16;
    if (rank != owner) {
      EACH(mma, C::MMAS_M) EACH(vector, VECTORS)
        st_async(&acc[mma][vector * 4],
                 shared_address(shared) + first + (rank - (rank > owner)) * PARTIAL_BYTES + (mma * VECTORS + vector) * VECTOR_BYTES,
                 received[warp], owner);
      return;
    }

    if (lane == 0) received[warp].arrive_expect_tx((C::SPLIT_K - 1) * PARTIAL_BYTES);
    received[warp].wait(0);
    EACH(sender, C::SPLIT_K - 1) EACH(mma, C::MMAS_M) EACH(vector, VECTORS) {
      const char* sent = shared + first + sender * PARTIAL_BYTES + (mma * VECTORS + vector) * VECTOR_BYTES;
      typename C::Acc partial[4];
      load(partial, reinterpret_cast<const typename C::Acc*>(sent));
      EACH(i, 4) acc[mma][vector * 4 + i] += partial[i];
    }
  }
};
