// The operations of a rule's programs. eager/rules.py is their specification.
// Included inside a namespace. Of `L` it needs Real, Vec, kWidth and sqrt.

template <class L, class Function>
inline typename L::Vec lane_by_lane(typename L::Vec x, typename L::Vec y, Function function) {
  typename L::Real first[L::kWidth], second[L::kWidth];
  std::memcpy(first, &x, sizeof x), std::memcpy(second, &y, sizeof y);
  for (int lane = 0; lane < L::kWidth; ++lane) first[lane] = function(first[lane], second[lane]);
  std::memcpy(&x, first, sizeof x);
  return x;
}

// Runs one operation on registers of `kVectors` vectors each, so that one dispatch serves them all.
template <class L, int kVectors>
__attribute__((always_inline)) inline void execute(const Instruction& instruction,
                                                   typename L::Vec (*registers)[kVectors]) {
  using Vec = typename L::Vec;
  const Vec zero{}, one = zero + typename L::Real(1);
  const Vec *x = registers[instruction.arguments[0]], *y = registers[instruction.arguments[1]];
  const Vec *z = registers[instruction.arguments[2]], *w = registers[instruction.arguments[3]];
  Vec* result = registers[instruction.result];
#define EACH(value)                                                             \
  _Pragma("GCC unroll 8") for (int i = 0; i < kVectors; ++i) result[i] = value; \
  break
  switch (instruction.op) {
    case kAdd: EACH(x[i] + y[i]);
    case kSub: EACH(x[i] - y[i]);
    case kMul: EACH(x[i] * y[i]);
    case kDiv: EACH(x[i] / y[i]);
    case kPow: EACH(lane_by_lane<L>(x[i], y[i], [](double a, double b) { return std::pow(a, b); }));
    case kMax: EACH(x[i] != x[i] ? x[i] : x[i] > y[i] ? x[i] : y[i]);
    case kMin: EACH(x[i] != x[i] ? x[i] : x[i] < y[i] ? x[i] : y[i]);
    case kLess: EACH(x[i] < y[i] ? one : zero);
    case kAtMost: EACH(x[i] <= y[i] ? one : zero);
    case kEqual: EACH(x[i] == y[i] ? one : zero);
    case kWhere: EACH(x[i] != zero ? y[i] : z[i]);
    case kSqrt: EACH(L::sqrt(x[i]));
    case kAbs: EACH((x[i] < zero ? -x[i] : x[i]) + zero);
    case kSign: EACH((x[i] > zero ? one : zero) - (x[i] < zero ? one : zero));
    case kLog: EACH(lane_by_lane<L>(x[i], x[i], [](double a, double) { return std::log(a); }));
    case kBlend: {
      const Vec a = x[0], b = z[0];
      EACH(a * y[i] + b * w[i]);
    }
  }
#undef EACH
}

template <class L, int kVectors>
inline void execute(const Program& program, typename L::Vec (*registers)[kVectors]) {
  for (int32_t n = 0; n < program.instruction_count; ++n) execute<L, kVectors>(program.instructions[n], registers);
}
