// The blocks of a cluster, which can write to each other's shared memory. Only Hopper and later have them.

// A block must have started before another writes to it. A later `cluster_wait` makes sure of that.
inline void cluster_arrive_at_start() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// What a thread wrote before it arrived, all can read once they have waited.
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
inline void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The same place in the shared memory of the block with this rank.
template <class T>
T* in_block(T* shared, int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}
