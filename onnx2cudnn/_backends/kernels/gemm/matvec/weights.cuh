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
