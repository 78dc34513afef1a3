// Hopper's asynchronous units: TMA, which copies boxes of tensors to and from shared memory; the
// barriers that it signals; and wgmma, with which a warpgroup of four warps multiplies matrices.

#define ASM(...) asm volatile(__VA_ARGS__ : "memory")

struct alignas(128) TensorMap {
  u64 opaque[16];
  void prefetch() const { ASM("prefetch.tensormap [%0];" ::"l"(this)); }
};

// True in one lane of a whole warp, always the same one.
inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// The place of a shared address in another block of the cluster.
inline u32 in_block(u32 address, u32 block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// A phase ends once `count` threads have arrived and every expected byte has.
struct Barrier {
  u32 address;
  Barrier operator[](int index) const { return {address + 8 * index}; }
  void start(int count) const { ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count)); }
  void arrive() const { ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address)); }
  void arrive_in(u32 block) const { ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, block))); }
  void arrive_expecting(u32 bytes) const {
    ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes));
  }
  // Waits for the end of a phase of this parity. A new barrier counts as past an odd one.
  void wait(u32 parity) const {
    ASM("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
        ::"r"(address), "r"(parity));
  }
};

// Counts in shared memory. It is true for the last of each `total` callers, who starts the count again.
inline bool count_up(u32 counter, u32 total) {
  u32 before;
  ASM("atom.relaxed.cta.shared::cta.inc.u32 %0, [%1], %2;" : "=r"(before) : "r"(counter), "r"(total - 1));
  return before == total - 1;
}

// A position in a ring of SIZE slots, and the parity of the laps so far.
template <int SIZE>
struct Ring {
  u32 slot, parity;
  explicit Ring(u32 position = 0) : slot(position % SIZE), parity(position / SIZE % 2) {}
  void advance() { if (++slot == SIZE) slot = 0, parity ^= 1; }
};

// Boxes of tensors, by their innermost coordinate first. What lies outside reads as 0, and is not written.
#define TMA_LOAD(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"
inline void tma_load(u32 to, const TensorMap& map, Barrier done, int x, int y) {
  ASM(TMA_LOAD("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y));
}

// With several BLOCKS, the box and its signal reach the same place in each block of the cluster.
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

// One tap of consecutive windows, the first of which has its corner at `left` and `top`.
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
inline void publish_to_tma() {
  ASM("fence.proxy.async.shared::cta;" ::);
  __syncwarp();
}

inline void tma_store(u32 from, const TensorMap& map, int x, int y) {
  ASM("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1]; cp.async.bulk.commit_group;"
      ::"l"(&map), "r"(from), "r"(x), "r"(y));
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

// Where TMA puts a byte of a box with rows of PITCH bytes, so that banks do not clash.
template <int PITCH>
u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & PITCH / 16 - 1) << 4; }

// In a box of 16 such rows, this lane's address for the fragments of the 16 columns of `piece`.
template <int PITCH>
u32 fragment_row(int piece) { return swizzled<PITCH>(threadIdx.x % 16 * PITCH + piece * 32 + threadIdx.x % 32 / 16 * 16); }

// Describes such a box to wgmma. Adding n to a descriptor moves it on by 16 n bytes. Each eight rows
// start OCTET_BYTES after the last, and rows longer than PITCH go on in a box PANEL_BYTES further.
template <int PITCH, int OCTET_BYTES = 8 * PITCH, int PANEL_BYTES = 16>
u64 matrix_descriptor(u32 address) {
  constexpr u64 MODE = PITCH == 128 ? 1 : PITCH == 64 ? 2 : 3;
  return MODE << 62 | u64(OCTET_BYTES / 16) << 32 | PANEL_BYTES / 16 << 16 | (address & 0x3ffff) / 16;
}

// The address never carries into the descriptor's upper word, which so stays a constant.
inline u64 advanced(u64 descriptor, u32 bytes) { return descriptor >> 32 << 32 | u32(descriptor) + bytes / 16; }

inline void wgmma_fence() { ASM("wgmma.fence.sync.aligned;" ::); }
inline void wgmma_commit() { ASM("wgmma.commit_group.sync.aligned;" ::); }
template <int PENDING>
void wgmma_wait() { ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)); }

// Stops the compiler from moving uses of wgmma's registers across this point.
template <int N>
void pin(float (&sums)[N]) { EACH(i, N) ASM("" : "+f"(sums[i]) :); }

template <int N>
void pin(int (&sums)[N]) { EACH(i, N) ASM("" : "+r"(sums[i]) :); }

// Sixteen rows by sixteen columns of 16-bit values, in the order of the fragments of a GEMM.
inline void load_fragments(u32 (&r)[4], u32 row) {
  ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row));
}
inline void store_fragments(const u32 (&r)[4], u32 row) {
  ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(row));
}

// Writes four floats to another block, and counts their bytes at its barrier.
inline void send(const float* values, u32 to, Barrier done, u32 block) {
  ASM("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
      ::"r"(in_block(to, block)), "r"(in_block(done.address, block)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

inline void send(const int* values, u32 to, Barrier done, u32 block) {
  float same_bits[4];
  EACH(i, 4) same_bits[i] = __int_as_float(values[i]);
  send(same_bits, to, done, block);
}

inline void meet_cluster() {
  __syncwarp();
  ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
}

// Comes between starting barriers and anyone's use of them.
template <int BLOCKS>
void publish_barriers() {
  ASM("fence.mbarrier_init.release.cluster;" ::);
  __syncthreads();
  if constexpr (BLOCKS > 1) meet_cluster();
}
