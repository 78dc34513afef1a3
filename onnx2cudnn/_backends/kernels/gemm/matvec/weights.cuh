// A matrix of weights, N x K. A lane `fetch`es LANE terms of a row in one load, and
// later takes them as PARTS fragments of T. `reordered` puts a fragment of inputs in the same order.

using Fragment = Vector<u32, 4>;

// Volatile, so that the first loads stay ahead of the wait for the kernel before.
inline Fragment stream_in(const void* from) {
  Fragment f;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.lane[0]), "=r"(f.lane[1]), "=r"(f.lane[2]), "=r"(f.lane[3]) : "l"(from));
  return f;
}

inline u32 to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

inline void mma_sync(f32, float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(to_tf32(a[0])), "r"(to_tf32(a[1])), "r"(to_tf32(a[2])), "r"(to_tf32(a[3])),
        "r"(to_tf32(b0)), "r"(to_tf32(b1)));
}

template <class T>
struct DenseWeights {
  static constexpr int LANE = 16 / sizeof(T), PARTS = 1;
  using Terms = Fragment;
  const T* data;

  void advance(i64 terms) { data += terms; }
  Terms fetch(int term) const { return stream_in(data + term); }
  static Fragment part(const Terms& terms, int) { return terms; }
  static Fragment reordered(const Fragment& inputs) { return inputs; }
};
