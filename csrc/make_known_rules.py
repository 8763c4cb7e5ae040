"""Writes known_rules.h from the rules that the library has: `python csrc/make_known_rules.py`.

A rule that is missing from that file, or has changed since, is interpreted, with the same results.
"""

from pathlib import Path

from fused_optim import AdEMAMix, Lion
from fused_optim_kernels.cpu.rules import encoded

_RULES = {kind.__name__: kind._algorithm.RULE for kind in (Lion, AdEMAMix)}


def header() -> str:
    lines = ["// make_known_rules.py has written this file from the rules in Python. Do not edit it."]
    for name, rule in _RULES.items():
        program = encoded(rule).of_elements
        outputs = ", ".join(map(str, program.outputs[: program.output_count]))
        lines += [
            "",
            f"struct {name} {{",
            f"  static constexpr int kCoefficients = {rule.coefficients};",
            f"  static constexpr int kRegisters = {program.register_count};",
            f"  static constexpr int32_t kOutputs[] = {{{outputs}}};",
            "  static constexpr Instruction kInstructions[] = {",
            *(
                f"      {{Op({one.op}), {one.result}, {{{', '.join(map(str, one.arguments))}}}}},"
                for one in program.instructions[: program.instruction_count]
            ),
            "  };",
            "};",
        ]
    return "\n".join([*lines, "", f"using KnownRules = std::tuple<{', '.join(_RULES)}>;", ""])


if __name__ == "__main__":
    Path(__file__).with_name("known_rules.h").write_text(header(), encoding="utf-8")
