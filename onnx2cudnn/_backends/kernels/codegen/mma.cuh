// Wrappers for Ampere's PTX: mma.sync, and the ldmatrix and cp.async that feed it.
//
// In an accumulator of mma.sync or wgmma, a warp holds 16 rows, in `n8` tiles of eight columns. Of each
// tile a thread has four elements: columns `lane % 4 * 2` and the next, in rows `lane / 4 + 8 * r`
// for r = 0 and 1. So the four lanes of a quad share their two rows.

#if __CUDA_ARCH__ >= 800

// Every mma is volatile. Otherwise the compiler may copy it into both arms of a branch that lanes
// take differently, and the warp hangs.
#define MMA(T, name)                                                                            \
  inline void mma_sync(T, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {               \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32"                  \
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                        \
  }                                                                                             \
  inline u32 pack(T, float low, float high) {                                                   \
    u32 pair;                                                                                   \
    asm("cvt.rn." name "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                \
    return pair;                                                                                \
  }
MMA(f16, "f16")
MMA(bf16, "bf16")

// Tags for how floats are multiplied. 3xTF32 keeps nearly all their bits, with three MMAs.
struct tf32 {};
struct tf32x3 {};

// Tensor cores cut off the last 13 bits. This adds what that loses on average, in one instruction.
inline u32 unbiased(u32 bits) { return __float_as_uint(__uint_as_float(bits) * (1 + 0x1.7p-12f)); }

inline void mma_sync(tf32, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(unbiased(a[0])), "r"(unbiased(a[1])), "r"(unbiased(a[2])), "r"(unbiased(a[3])),
        "r"(unbiased(b0)), "r"(unbiased(b1)));
}

inline void mma_sync(tf32x3, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  auto rest = [](u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(unbiased(x) & ~0x1fff)); };
  const u32 rest_of_a[4] = {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])};
  mma_sync(tf32(), d, rest_of_a, b0, b1);
  mma_sync(tf32(), d, a, rest(b0), rest(b1));
  mma_sync(tf32(), d, a, b0, b1);
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <bool TRANSPOSED>
void ldmatrix(u32 (&r)[4], const void* row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

// Starts copying BYTES to shared memory, or zeros unless `inside`. REUSED keeps them in L1 too.
template <int BYTES, bool REUSED = false>
void cp_async(void* to, const void* from, bool inside) {
  if constexpr (BYTES == 16 && !REUSED)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(inside ? BYTES : 0), "n"(BYTES) : "memory");
}

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING groups of the whole block's copies have arrived.
template <int PENDING>
void cp_async_wait_and_sync() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncthreads();
}

#endif
