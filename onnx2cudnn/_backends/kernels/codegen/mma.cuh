// Wrappers for Ampere's PTX: mma.sync, and the ldmatrix and cp.async that feed it. Turing gets the
// same functions for float16 and integers, from its smaller instructions and plain copies.
//
// In an accumulator of mma.sync or wgmma, a warp holds 16 rows, in `n8` tiles of eight columns. Of each
// tile a thread has four elements: columns `lane % 4 * 2` and the next, in rows `lane / 4 + 8 * r`
// for r = 0 and 1. So the four lanes of a quad share their two rows.

// Tags for what is multiplied, besides f16 and bf16. 3xTF32 keeps nearly all of a float's bits.
struct tf32 {};
struct tf32x3 {};
struct e4m3;
struct e5m2;
template <class A, class B>
struct Codes {};

// Every mma is volatile. Otherwise the compiler may copy it into both arms of a branch that lanes
// take differently, and the warp hangs. Each takes 16 rows of 32 bytes, by 8 columns.
#define MMA(Acc, constraint, form, ...)                                                     \
  inline void mma_sync(__VA_ARGS__, Acc (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {       \
    asm volatile("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                    \
  }

#if __CUDA_ARCH__ >= 800
MMA(float, "+f", "m16n8k16.row.col.f32.f16.f16.f32", f16)
MMA(float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32", bf16)
#define INTEGER_MMA(A, B, types) MMA(int, "+r", "m16n8k32.row.col.s32." types ".s32", Codes<A, B>)
#else
inline void mma_sync(f16, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  EACH(half, 2)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[half * 2]), "r"(a[half * 2 + 1]), "r"(half ? b1 : b0));
}
#define INTEGER_MMA(A, B, types)                                                            \
  inline void mma_sync(Codes<A, B>, int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {       \
    EACH(i, 4)                                                                              \
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
          : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0));  \
  }
#endif
INTEGER_MMA(i8, i8, "s8.s8")
INTEGER_MMA(i8, u8, "s8.u8")
INTEGER_MMA(u8, i8, "u8.s8")
INTEGER_MMA(u8, u8, "u8.u8")

#if __CUDA_ARCH__ >= 890
#define FP8_MMA(A, B) MMA(float, "+f", "m16n8k32.row.col.f32." #A "." #B ".f32", Codes<A, B>)
FP8_MMA(e4m3, e4m3)
FP8_MMA(e4m3, e5m2)
FP8_MMA(e5m2, e4m3)
FP8_MMA(e5m2, e5m2)
#endif

// Two floats as one register of 16-bit T.
template <class T>
u32 pack(T, float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return T(low).bits | u32(T(high).bits) << 16;
#endif
}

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
#if __CUDA_ARCH__ >= 800
  if constexpr (BYTES == 16 && !REUSED)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(inside ? BYTES : 0), "n"(BYTES) : "memory");
#else
  using Words = Vector<u32, BYTES / 4>;
  *static_cast<Words*>(to) = inside ? *static_cast<const Words*>(from) : Words{};
#endif
}

inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until all but the last PENDING groups of this thread's copies have arrived.
template <int PENDING>
void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// The same for the whole block's copies.
template <int PENDING>
void cp_async_wait_and_sync() {
  cp_async_wait<PENDING>();
  __syncthreads();
}
