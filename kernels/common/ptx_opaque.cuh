// Inline assembly that takes no instruction, and only keeps a fact from the compiler.
#pragma once

namespace ptx {

// The same number, with no relation to any other that the compiler could use.
__device__ inline int opaque(int number) {
  asm("" : "+r"(number));
  return number;
}

}  // namespace ptx
