// A 16-bit weight with its master. eager/masters.py is the specification.
// Included inside an instruction set's namespace, after floats.h.

template <class L>
inline typename L::Floats rounded(typename L::Floats master, Format format) {
  if (format == kBFloat16) return as_floats<L>((as_bits<L>(master) + 0x8000u) & kHighHalf);
  char halves[2 * L::kWidth];
  L::store_half(halves, master);
  return L::load_half(halves);
}

template <class L>
inline typename L::Floats load_master(const Format* format, char* const* at, int64_t i) {
  using Floats = typename L::Floats;
  const Floats weight = load_float<L>(format[kParam], at[kParam], i);
  if (format[kMaster] == kRemainder) {
    const typename L::Bits remainder = (L::load_u16(at[kMaster] + 2 * i) ^ 0x8000u) - 0x8000u;
    const Floats master = as_floats<L>(as_bits<L>(weight) + remainder);
    return master == master ? master : weight;
  }
  const Floats master = read<Floats>(at[kMaster] + 4 * i);
  return rounded<L>(master, format[kParam]) == weight ? master : weight;
}

template <class L>
inline void store_master(const Format* format, char* const* at, int64_t i, typename L::Bits master) {
  if (format[kMaster] == kRemainder) {
    L::store_u16(at[kMaster] + 2 * i, master & 0xffffu);
  } else {
    write(at[kMaster] + 4 * i, master);
  }
  if (format[kParam] == kFloat16) return L::store_half(at[kParam] + 2 * i, as_floats<L>(master));
  L::store_u16(at[kParam] + 2 * i, (master + 0x8000u) >> 16);
}
