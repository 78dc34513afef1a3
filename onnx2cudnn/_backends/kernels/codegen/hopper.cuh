// Wrappers for Hopper's PTX: TMA, which copies boxes of tensors to and from shared memory; the
// mbarriers that it signals; wgmma, the MMA of a warpgroup of four warps; and clusters.

#define ASM(...) asm volatile(__VA_ARGS__ : "memory")

struct alignas(128) TensorMap {
  u64 opaque[16];
  void prefetch() const { ASM("prefetch.tensormap [%0];" ::"l"(this)); }
  // For a map in global memory that the host has rewritten, of which TMA may have cached the last.
  void acquire() const { ASM("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(this)); }
};

// True in one lane of a whole warp, always the same one.
inline bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Maps a shared address to the same place in another block of the cluster.
inline u32 cluster_address(u32 address, u32 block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// An mbarrier. A phase ends once `count` threads have arrived and every expected byte has.
struct Barrier {
  u32 address;
  Barrier operator[](int index) const { return {address + 8 * index}; }
  void init(int count) const { ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count)); }
  void arrive() const { ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address)); }
  void arrive_remote(u32 block) const { ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(address, block))); }
  void arrive_expect_tx(u32 bytes) const {
    ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes));
  }
  // Waits for the end of a phase of this parity. A new barrier counts as past an odd one.
  void wait(u32 parity) const {
    ASM("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
        ::"r"(address), "r"(parity));
  }
};

// Counts an arrival in shared memory. It is true for the last of `total`, which also resets the count.
inline bool is_last_arrival(u32 counter, u32 total) {
  u32 before;
  ASM("atom.relaxed.cta.shared::cta.inc.u32 %0, [%1], %2;" : "=r"(before) : "r"(counter), "r"(total - 1));
  return before == total - 1;
}

// A position in a ring of STAGES buffers, and the parity to wait for there, which flips with each lap.
template <int STAGES>
struct PipelineState {
  u32 stage, parity;
  explicit PipelineState(u32 position = 0) : stage(position % STAGES), parity(position / STAGES % 2) {}
  void advance() { if (++stage == STAGES) stage = 0, parity ^= 1; }
};

// TMA takes the innermost coordinate first. What lies outside reads as 0, and is not written.
#define TMA_LOAD(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"
inline void tma_load(u32 to, const TensorMap& map, Barrier done, int x, int y) {
  ASM(TMA_LOAD("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y));
}

// With several BLOCKS it is a multicast: the box and its signal reach each block of the cluster.
template <int BLOCKS = 1>
void tma_load(u32 to, const TensorMap& map, Barrier done, int x, int y, int z) {
  if constexpr (BLOCKS == 1)
    ASM(TMA_LOAD("3d") " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z));
  else
    ASM(TMA_LOAD("3d") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
        ::"r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "h"(u16((1 << BLOCKS) - 1)));
}

inline void tma_load(u32 to, const TensorMap& map, Barrier done, int x, int y, int z, int w) {
  ASM(TMA_LOAD("4d") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w));
}

inline void tma_load(u32 to, const TensorMap& map, Barrier done, int x, int y, int z, int w, int v) {
  ASM(TMA_LOAD("5d") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
      ::"r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v));
}

// Loads one filter tap (dx, dy) for consecutive output pixels. The first's window starts at `left`, `top`.
inline void tma_load_im2col(u32 to, const TensorMap& map, Barrier done, int channel, int left, int top, int image, u16 dx, u16 dy) {
  ASM("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
      ::"r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(left), "r"(top), "r"(image), "h"(dx), "h"(dy));
}

inline void tma_load_im2col(u32 to, const TensorMap& map, Barrier done, int channel, int left, int top, int front,
                            int image, u16 dx, u16 dy, u16 dz) {
  ASM("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
      ::"r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(left), "r"(top), "r"(front), "r"(image),
      "h"(dx), "h"(dy), "h"(dz));
}

// Makes what a warp has written to shared memory visible to TMA.
inline void tma_store_fence() {
  ASM("fence.proxy.async.shared::cta;" ::);
  __syncwarp();
}

inline void tma_store(u32 from, const TensorMap& map, int x, int y) {
  ASM("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1]; cp.async.bulk.commit_group;"
      ::"l"(&map), "r"(from), "r"(x), "r"(y));
}

inline void tma_store(u32 from, const TensorMap& map, int x, int y, int z) {
  ASM("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1]; cp.async.bulk.commit_group;"
      ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z));
}

inline void tma_store(u32 from, const TensorMap& map, int x, int y, int z, int w) {
  ASM("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1]; cp.async.bulk.commit_group;"
      ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z), "r"(w));
}

inline void tma_store(u32 from, const TensorMap& map, int x, int y, int z, int w, int v) {
  ASM("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1]; cp.async.bulk.commit_group;"
      ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v));
}

// Waits until all but the last PENDING of this thread's stores have left shared memory.
template <int PENDING>
void tma_store_wait() { ASM("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING)); }

// The offset of a byte under TMA's swizzle, which avoids bank conflicts, in a box with rows of PITCH bytes.
template <int PITCH>
u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & PITCH / 16 - 1) << 4; }

// This lane's offset for ldmatrix or stmatrix of the 16x16 block number `piece`, in such a box of 16 rows.
template <int PITCH>
u32 fragment_row(int piece) { return swizzled<PITCH>(threadIdx.x % 16 * PITCH + piece * 32 + threadIdx.x % 32 / 16 * 16); }

// wgmma's descriptor of a swizzled box. Adding n moves it on by 16 n bytes. Each eight rows start
// STRIDE_BYTES after the last, and rows longer than PITCH go on in a box LEADING_BYTES further.
template <int PITCH, int STRIDE_BYTES = 8 * PITCH, int LEADING_BYTES = 16>
u64 matrix_descriptor(u32 address) {
  constexpr u64 MODE = PITCH == 128 ? 1 : PITCH == 64 ? 2 : PITCH == 32 ? 3 : 0;  // rows of 16 bytes are not swizzled
  return MODE << 62 | u64(STRIDE_BYTES / 16) << 32 | LEADING_BYTES / 16 << 16 | (address & 0x3ffff) / 16;
}

// Moves a descriptor on. The address never carries into the upper word, which so stays a constant.
inline u64 advanced(u64 descriptor, u32 bytes) { return descriptor >> 32 << 32 | u32(descriptor) + bytes / 16; }

inline void wgmma_fence() { ASM("wgmma.fence.sync.aligned;" ::); }
inline void wgmma_commit() { ASM("wgmma.commit_group.sync.aligned;" ::); }
template <int PENDING>
void wgmma_wait() { ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)); }

// Stops the compiler from moving uses of wgmma's accumulators across this point.
template <int N>
void fence_operands(float (&acc)[N]) { EACH(i, N) ASM("" : "+f"(acc[i]) :); }

template <int N>
void fence_operands(int (&acc)[N]) { EACH(i, N) ASM("" : "+r"(acc[i]) :); }

// These move a 16x16 block of 16-bit values between shared memory and MMA fragments.
inline void ldmatrix(u32 (&r)[4], u32 row) {
  ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row));
}
inline void stmatrix(const u32 (&r)[4], u32 row) {
  ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(row));
}

// Writes four floats to another block, and counts their bytes at its barrier.
inline void st_async(const float* values, u32 to, Barrier done, u32 block) {
  ASM("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
      ::"r"(cluster_address(to, block)), "r"(cluster_address(done.address, block)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

inline void st_async(const int* values, u32 to, Barrier done, u32 block) {
  float same_bits[4];
  EACH(i, 4) same_bits[i] = __int_as_float(values[i]);
  st_async(same_bits, to, done, block);
}

inline void cluster_sync() {
  __syncwarp();
  ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
}

// Makes initialised barriers visible to all threads of the cluster's BLOCKS.
template <int BLOCKS>
void fence_barrier_init() {
  ASM("fence.mbarrier_init.release.cluster;" ::);
  __syncthreads();
  if constexpr (BLOCKS > 1) cluster_sync();
}
