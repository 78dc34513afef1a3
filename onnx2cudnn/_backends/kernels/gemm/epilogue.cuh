// What a GEMM on mma.sync does with the sums of adjacent channels, from column n on in row m.
//
// `compute(m, n, sums)` gives the results and `store(m, n, results)` writes them. They are apart, since
// the compiler moves no load above a store: a kernel that computes many results first has all
// their loads in flight together.
template <class Compute, class Store>
struct Epilogue {
  Compute compute;
  Store store;
};

template <class Compute, class Store>
Epilogue(Compute, Store) -> Epilogue<Compute, Store>;
