// Where attention for one query finds its keys, or its values.
//
// A thread first takes `of` one head, at its own eight columns. `locate` is apart from `load`, so that
// the slots of several keys are on their way before the first is needed.

template <class T>
Vector<T, 8> eight_at(const T* first, bool present) {
  return present ? *reinterpret_cast<const Vector<T, 8>*>(first) : Vector<T, 8>{};
}

template <class T>
struct StoredRows {
  Heads<const T> heads;

  struct Own {
    const T* first;
    i64 pitch;
    bool present;

    int locate(int key, bool wanted) const { return key; }
    Vector<T, 8> load(int key, int, bool wanted) const { return eight_at(first + key * pitch, present && wanted); }
  };

  Own of(int batch, int head, int column, bool present) const {
    return {heads.at(batch, head, 0) + column, heads.row_stride, present};
  }

  // All rows but the newest are final, and can be on their way to L2 while the kernel ahead runs.
  void prefetch(int batch, int head, int key, int column) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(heads.at(batch, head, key) + column));
  }
};

// Each row's `past` tokens lie in any of a pool's slots, up to its start. Its new token comes there, and then zeros.
template <class T>
struct Pages {
  const T* pool;
  int size, pitch, width;  // of the pool
  const u32* slots;
  int past, batch_stride, key_stride;  // of the slots

  // Any large number, such as autotuning's noise, stands for the last slot.
  int within(u32 slot) const { return min(slot, u32(size - 1)); }
};

template <class T, class Start, class New>
struct PagedRows : Pages<T> {
  Start start_of;
  New fetch_new;

  struct Own {
    Pages<T> all;
    const T* first;
    const u32* slots;
    int start;
    bool present;
    Vector<T, 8> newest;

    int locate(int key, bool wanted) const { return wanted && key < min(start, all.past) ? all.within(slots[key * all.key_stride]) : -1; }

    Vector<T, 8> load(int key, int slot, bool wanted) const {
      Vector<T, 8> row = wanted && key == start ? newest : Vector<T, 8>{};
      if (present && slot >= 0) row = *reinterpret_cast<const Vector<T, 8>*>(first + i64(slot) * all.pitch);
      return row;
    }
  };

  Own of(int batch, int head, int column, bool present) const {
    Own own{*this, this->pool + head * this->width + column, this->slots + batch * this->batch_stride, start_of(batch), present, {}};
    if (present) fetch_new(batch, head, column, own.newest.lane);
    return own;
  }

  // In the first layer the slots may not be written yet, so this read leaves nothing in L1.
  void prefetch(int batch, int head, int key, int column) const {
    if (key >= this->past) return;
    const int slot = this->within(__ldcg(this->slots + batch * this->batch_stride + key * this->key_stride));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(this->pool + i64(slot) * this->pitch + head * this->width + column));
  }
};

template <class T, class Start, class New>
PagedRows<T, Start, New> paged_rows(Pages<T> pages, Start start, New fetch) {
  return {pages, start, fetch};
}
