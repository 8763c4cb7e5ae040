// make_known_rules.py has written this file from the rules in Python. Do not edit it.

struct Lion {
  static constexpr int kCoefficients = 4;
  static constexpr int kRegisters = 8;
  static constexpr int32_t kOutputs[] = {6, 7};
  static constexpr Instruction kInstructions[] = {
      {Op(15), 6, {2, 1, 3, 0}},
      {Op(13), 6, {6, 0, 0, 0}},
      {Op(15), 7, {4, 1, 5, 0}},
  };
};

struct AdEMAMix {
  static constexpr int kCoefficients = 9;
  static constexpr int kRegisters = 18;
  static constexpr int32_t kOutputs[] = {17, 13, 14, 15};
  static constexpr Instruction kInstructions[] = {
      {Op(15), 13, {4, 1, 5, 0}},
      {Op(2), 14, {0, 0, 0, 0}},
      {Op(15), 14, {6, 2, 7, 14}},
      {Op(15), 15, {8, 3, 9, 0}},
      {Op(15), 16, {10, 13, 11, 15}},
      {Op(11), 17, {14, 0, 0, 0}},
      {Op(0), 17, {17, 12, 0, 0}},
      {Op(3), 17, {16, 17, 0, 0}},
  };
};

using KnownRules = std::tuple<Lion, AdEMAMix>;
