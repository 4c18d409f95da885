"""Loop programs as LLVM IR: what the CPU, C and CUDA back ends share."""
